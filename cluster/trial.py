"""Trying a grammar in a process of its own, before a server's process compiles it.

A small grammar can take llguidance minutes, or overflow its stack. No limit on size rules that out.
"""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose one would put output in the log
CPU_S = 1
STACK_BYTES = 1 << 20  # well below that of the threads which will compile it again
REMEMBERED_VERDICTS = 256

_turn = threading.Lock()


@lru_cache(REMEMBERED_VERDICTS)
def problem_with(lark: str) -> str:
    """Why a grammar cannot be used, or nothing."""
    with _turn:
        if _process().poll() is not None:
            _process.cache_clear()
        process = _process()
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            print(json.dumps(lark), file=process.stdin, flush=True)
        if verdict := process.stdout.readline():
            return str(json.loads(verdict))
        process.communicate()
        if process.returncode not in (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT):
            raise OSError(f"the process that tries grammars ended with {process.returncode}")
        return f"it is nested too deeply, or takes more than {CPU_S} s to compile"


@cache
def _process() -> subprocess.Popen[str]:
    """It ends when its input closes."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def _try(lark: str, words: LLTokenizer) -> str:
    signal.setitimer(signal.ITIMER_PROF, CPU_S)  # its signal ends this process
    if not (problem := LLMatcher.validate_grammar(lark, limits=LIMITS)):
        # Only for the time that it takes, so any token will do for one of the model's.
        plain = re.sub(r"<\[\d+\]>", f"<[{words.eos_token}]>", lark)
        LLMatcher(words, plain, log_level=0, limits=LIMITS).compute_bitmask()
    signal.setitimer(signal.ITIMER_PROF, 0)
    # Its line numbers and excerpts are of our grammar, which the caller never saw.
    return re.sub(r"^at \d+\(\d+\): |\s+\d+ \| .*", "", problem[:500], flags=re.DOTALL)


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    thread, any_words = ThreadPoolExecutor(1), LLTokenizer("byte")
    for line in sys.stdin:
        print(json.dumps(thread.submit(_try, json.loads(line), any_words).result()), flush=True)
