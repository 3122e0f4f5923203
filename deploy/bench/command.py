"""The two modes of `polyrank bench`: a load test of `--url`, or a comparison with other systems."""

import json
import os
import random
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deploy.bench import report
from deploy.bench.comparison import compare
from deploy.bench.endpoint import Endpoint
from deploy.bench.traffic import Traffic
from deploy.bench.workload import MODEL
from deploy.client import root_of


def bench_peers(
    model: str = MODEL,
    rounds: int = 2,
    stream: bool = False,
    peft: bool = True,
    llama_server: str | None = None,
    output: Path | None = None,
    plot: Path | None = None,
) -> None:
    """Run workload W on Polyrank and the other systems, and print the comparison.

    `output` and `plot` are optional files for the JSON results and for a chart.
    """
    if rounds < 1:
        raise ValueError("--rounds must be at least 1")
    if llama_server and not shutil.which(llama_server):
        raise FileNotFoundError(f"there is no program at {llama_server}")
    _check_ahead(output, plot, peft=peft, gguf=bool(llama_server))
    figures = compare(model, rounds, stream, peft, llama_server)
    report.print_comparison(figures)
    _save(figures, output)
    if plot:
        report.plot_comparison(figures, plot)


def bench_url(
    url: str,
    key: str | None = None,
    models: list[str] | None = None,
    seed: int | None = None,
    output: Path | None = None,
    plot: Path | None = None,
    **shape: Any,
) -> int:
    """Load-test the server at `url`. Returns the exit status, which is 1 if a request failed.

    `shape` holds fields of `Traffic`.
    """
    _check_ahead(output, plot)
    endpoint = Endpoint(root_of(url), key or os.environ.get("POLYRANK_API_KEY"))
    traffic = Traffic(**shape)
    calls = traffic.calls(models or _listed(endpoint), random.Random(seed))
    run = endpoint.run(calls, traffic.clients, stream=True)
    report.print_run(run)
    _save({"version": 1, "url": url, "traffic": vars(traffic)} | run.figures(), output)
    if plot:
        report.plot_run(run, plot)
    return int(bool(run.errors))


def _listed(endpoint: Endpoint) -> list[str]:
    """The names of the server's adapters, or of its base models if it has no adapters."""
    cards = endpoint.get("/v1/models")["data"]
    return [card["id"] for card in cards if card.get("parent")] or [card["id"] for card in cards]


def _check_ahead(output: Path | None, plot: Path | None, **packages: bool) -> None:
    """Check for optional packages and output folders now, rather than fail after a long run."""
    for package, is_needed in (packages | {"matplotlib": bool(plot)}).items():
        if is_needed and not find_spec(package):
            way_out = ", or pass --no-peft" * (package == "peft")
            raise ValueError(f"this needs {package}: `pip install {package}`{way_out}")
    for path in filter(None, (output, plot)):
        if not path.parent.is_dir():
            raise FileNotFoundError(f"there is no folder for {path}")


def _save(figures: dict[str, Any], output: Path | None) -> None:
    if output:
        output.write_text(json.dumps(figures, indent=2) + "\n")
