"""The flags of `polyrank bench`. Heavy modules are imported only when the command runs."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

from deploy.bench.traffic import Popularity, Traffic

# Help texts for the integer fields of `Traffic`, each of which becomes a flag.
SHAPE = {
    "requests": "how many to send",
    "concurrency": "how many are open at a time, unless --rate is given",
    "prompt_tokens": "in each request",
    "output_tokens": "in each answer",
    "vocabulary": "prompts are random token ids below this",
}


def add_bench_command(commands: Any) -> None:
    """Add the `bench` subcommand to `commands`, the result of argparse's `add_subparsers`."""
    bench = commands.add_parser(
        "bench",
        help="measure any server, or compare ours with its peers",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    bench.add_argument("--json", dest="output", type=Path, metavar="FILE", help="save the figures")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as PNG, SVG or PDF")
    add = bench.add_argument_group(
        "workload W beside the peers, on servers of its own"
    ).add_argument
    for_peers = [
        add("--model", help="the base model (SmolLM2-135M-Instruct)"),
        add("--rounds", type=int, help="how often to run each case (2)"),
        add("--stream", action="store_true", help="ask for each answer as a stream"),
        add("--no-peft", dest="peft", action="store_false", help="leave out the slow peer"),
        add("--llama-server", metavar="PROGRAM", help="add llama.cpp's server"),
    ]
    add = bench.add_argument_group("a load for any OpenAI-compatible server").add_argument
    count, number = _positive(int), _positive(float)
    for_url = [
        add("--url", help="the server"),
        add("--api-key", dest="key", help="by default POLYRANK_API_KEY"),
        add("--models", nargs="+", metavar="NAME", help="by default all of its adapters"),
        add("--popularity", choices=get_args(Popularity), help="of those (in-turn)"),
        add("--rate", type=number, help="requests a second, with gamma-distributed gaps"),
        add("--cv", type=number, help="the gaps' deviation over their mean (1)"),
        add("--seed", type=int, help="by default, each run has other prompts"),
    ]
    for name, meaning in SHAPE.items():
        flag, default = "--" + name.replace("_", "-"), getattr(Traffic, name)
        for_url.append(add(flag, type=count, metavar="N", help=f"{meaning} ({default})"))
    bench.set_defaults(run=partial(_run, for_peers, for_url))


def _run(for_peers: list[Any], for_url: list[Any], **flags: Any) -> int | None:
    """Choose the mode by whether `--url` is given, and refuse the other mode's flags."""
    others, word = (for_peers, "has no use with") if "url" in flags else (for_url, "needs")
    if stray := [action.option_strings[0] for action in others if action.dest in flags]:
        raise ValueError(f"{stray[0]} {word} --url")
    if "cv" in flags and "rate" not in flags:
        raise ValueError("--cv needs --rate")
    from deploy.bench import command

    run: Callable[..., int | None] = command.bench_url if "url" in flags else command.bench_peers
    return run(**flags)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argparse type that accepts only a positive, finite value of `kind`."""

    def positive(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError
        return value

    return positive
