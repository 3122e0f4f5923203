"""Converting and trying a grammar in a sandbox, before a server's process compiles it.

A small grammar can take llguidance minutes, or overflow its stack. No limit on size rules that out.
"""

import os
import re
import threading
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from cluster.text.sandbox import LimitError, Sandbox, answer_calls

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose one would put output in the log
CPU_S = 1
NICENESS = 5  # so that many slow grammars leave the cores to the engine
STACK_BYTES = 1 << 20  # well below that of the threads which will compile it again
REMEMBERED_VERDICTS = 256

_TRIALS = Sandbox("cluster.text.grammar_check")


def check_grammar(lark: str) -> None:
    """Raises `ValueError` with the reason why it cannot be used."""
    _sandboxed("_try", lark)


def lark_of_grammar(grammar: str) -> str:
    """An expression for a GBNF or Lark grammar. Raises `ValueError`."""
    return _sandboxed("_convert_grammar", grammar)


def lark_of_regex(regex: str) -> str:
    return _sandboxed("_convert_regex", regex)


def _sandboxed(function: str, text: str) -> str:
    problem, result = _verdict(function, text)
    if problem:
        raise ValueError(problem)
    return result


@lru_cache(REMEMBERED_VERDICTS)
def _verdict(function: str, text: str) -> tuple[str, str]:
    try:
        return "", _TRIALS.call(function, text)
    except LimitError:
        return f"it is nested too deeply, or takes more than {CPU_S} s to compile", ""
    except ValueError as error:
        return str(error), ""


# The rest runs in the sandbox.


def _convert_grammar(grammar: str) -> str:
    try:
        return f"%lark {{\n{any_to_lark(grammar)}\n}}"
    except Exception as error:  # the converter raises the bare class
        raise ValueError(f"{type(error).__name__}: {error!s:.500}") from error


def _convert_regex(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'dw')}/"


def _try(lark: str) -> None:
    if problem := LLMatcher.validate_grammar(lark, limits=LIMITS):
        # Its line numbers and excerpts are of our grammar, which the caller never saw.
        raise ValueError(
            re.sub(r"^at \d+\(\d+\): |\s+\d+ \| .*", "", problem[:500], flags=re.DOTALL)
        )
    # Only for the time that it takes, so any token will do for one of the model's.
    words = _any_words()
    plain = re.sub(r"<\[\d+\]>", f"<[{words.eos_token}]>", lark)
    LLMatcher(words, plain, log_level=0, limits=LIMITS).compute_bitmask()


@cache
def _any_words() -> LLTokenizer:
    return LLTokenizer("byte")


if __name__ == "__main__":
    os.nice(NICENESS)
    threading.stack_size(STACK_BYTES)
    answer_calls(CPU_S, _convert_grammar, _convert_regex, _try)
