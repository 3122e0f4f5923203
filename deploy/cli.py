"""The `polyrank` command."""

import argparse
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deploy.settings import Settings

logger = logging.getLogger("polyrank")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        arguments.pop("run")(**arguments)
    except KeyboardInterrupt:
        pass
    except ValidationError as error:
        for problem in error.errors():
            logger.error("error: %s: %s", _flag(str(problem["loc"][0])), problem["msg"])
        return 2
    except (ValueError, OSError) as error:
        logger.error("error: %s", error)
        return 1
    return 0


# Commands import what they need when they run, so that --help and a bad flag answer at once.
def _serve(**flags: Any) -> None:
    settings = Settings(**flags)
    from deploy.server import serve

    serve(settings)


def _bench(**flags: Any) -> None:
    from deploy.bench.report import bench

    bench(**flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "polyrank", description="Serve many LoRA adapters on one model."
    )
    parser.add_argument("--version", action="version", version=f"polyrank {version('polyrank')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve",
        help="serve a model and its adapters",
        epilog="Each setting can also come from a variable, such as POLYRANK_CACHE_MEMORY.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    serve.set_defaults(run=_serve)
    for name, field in Settings.model_fields.items():
        options: dict[str, Any] = {"help": field.description}
        if name == "model":
            serve.add_argument(name, metavar="MODEL", nargs="?", **options)
            continue
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif field.default == []:
            options |= {"action": "extend", "nargs": "+", "metavar": "NAME=PATH"}
        elif field.default is not None:
            options["help"] += f" Default: {field.default}."
        serve.add_argument(_flag(name), **options)

    bench = commands.add_parser("bench", help="measure workload W over HTTP", allow_abbrev=False)
    bench.set_defaults(run=_bench)
    bench.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the base model"
    )
    bench.add_argument("--rounds", type=int, default=2, help="how often to run each case (2)")
    bench.add_argument("--stream", action="store_true", help="ask for each answer as a stream")
    bench.add_argument(
        "--no-peft", dest="peft", action="store_false", help="leave out the slow peer"
    )
    bench.add_argument(
        "--json", dest="output", type=Path, metavar="FILE", help="also write the figures here"
    )
    return parser


def _flag(setting: str) -> str:
    return "MODEL" if setting == "model" else "--" + setting.replace("_", "-")
