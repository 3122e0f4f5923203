"""Converts and test-compiles a request's grammar in a sandbox, before rank 0 compiles it.

Even a small grammar can take llguidance minutes or overflow its stack, so a size limit is not
enough. The public functions block until the sandbox answers, and cache their results.
"""

import os
import re
import threading
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from cluster.text.sandbox import LimitError, Sandbox, run_fork_server

LIMITS = LLParserLimits(verbose_errors=False)  # verbose errors would put generated text in the log
CPU_S = 1  # CPU seconds allowed for one conversion or check
NICENESS = 5  # low priority, so that slow grammars do not take CPU time from the engine
# Much smaller than the stack of the rank 0 thread that will compile the grammar again, so that a
# deeply nested grammar overflows here first.
STACK_BYTES = 1 << 20
CACHED_VERDICTS = 256

_SANDBOX = Sandbox("cluster.text.grammar_check")


def check_grammar(lark: str) -> None:
    """Raise `ValueError` with the reason if a Lark grammar is invalid or too costly to compile."""
    _sandboxed("_try", lark)


def lark_of_grammar(grammar: str) -> str:
    """Convert a GBNF or Lark grammar to an expression for use in a Lark rule.

    Raises `ValueError` if it cannot be converted.
    """
    return _sandboxed("_convert_grammar", grammar)


def lark_of_regex(regex: str) -> str:
    """Convert a regular expression to a Lark terminal. Raises `ValueError`."""
    return _sandboxed("_convert_regex", regex)


def _sandboxed(function: str, text: str) -> str:
    problem, result = _verdict(function, text)
    if problem:
        raise ValueError(problem)
    return result


@lru_cache(CACHED_VERDICTS)
def _verdict(function: str, text: str) -> tuple[str, str]:
    """Call the sandbox, and return (error, result). Errors are returned so that they are cached."""
    try:
        return "", _SANDBOX.call(function, text)
    except LimitError:
        return f"it is nested too deeply, or takes more than {CPU_S} s to compile", ""
    except ValueError as error:
        return str(error), ""


# The functions below run in the sandbox process.


def _convert_grammar(grammar: str) -> str:
    try:
        return f"%lark {{\n{any_to_lark(grammar)}\n}}"
    except Exception as error:  # llguidance's converter raises plain `Exception`
        raise ValueError(f"{type(error).__name__}: {error!s:.500}") from error


def _convert_regex(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'dw')}/"


def _try(lark: str) -> None:
    if problem := LLMatcher.validate_grammar(lark, limits=LIMITS):
        # Strip line numbers and excerpts from the message. They refer to the generated Lark
        # grammar, which the client never saw.
        raise ValueError(
            re.sub(r"^at \d+\(\d+\): |\s+\d+ \| .*", "", problem[:500], flags=re.DOTALL)
        )
    # Compute the first mask, only to check that it stays within the limits. The result is unused,
    # so a byte tokenizer is enough, with its EOS in place of each of the model's token ids.
    tokenizer = _byte_tokenizer()
    plain = re.sub(r"<\[\d+\]>", f"<[{tokenizer.eos_token}]>", lark)
    LLMatcher(tokenizer, plain, log_level=0, limits=LIMITS).compute_bitmask()


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


if __name__ == "__main__":
    os.nice(NICENESS)
    threading.stack_size(STACK_BYTES)
    run_fork_server(CPU_S, _convert_grammar, _convert_regex, _try)
