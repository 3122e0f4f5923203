"""Polyrank, a multi-LoRA LLM server. This module is the whole public Python API."""

import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

__all__ = ["build_app", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `polyrank` command, and return its exit status."""
    _claim_packages()
    from deploy import cli

    return cli.main(argv)


def build_app(args: Mapping[str, Any]) -> Any:
    """The Ray Serve application for these settings, which are named as `polyrank serve`'s flags."""
    _claim_packages()
    from deploy import builder

    return builder.build(args)


def _claim_packages() -> None:
    """Import our packages from beside this file. Their names are common, and a user's may lead."""
    for name in ("lora", "worker", "cluster", "deploy"):
        spec = PathFinder.find_spec(name, [str(Path(__file__).absolute().parent)])
        if spec is None or spec.loader is None:
            raise ImportError(f"Polyrank's package {name!r} is missing from beside {__file__}")
        if name not in sys.modules:
            sys.modules[name] = module = module_from_spec(spec)
            spec.loader.exec_module(module)
        elif (found := getattr(sys.modules[name], "__file__", None)) != spec.origin:
            raise ImportError(f"Polyrank needs the module name {name!r}, which {found} has taken")


if __name__ == "__main__":
    sys.exit(main())
