"""Prints the results of `polyrank bench` as tables, and plots them."""

from pathlib import Path
from statistics import median
from typing import Any

from deploy.bench.comparison import CASES, CEILING, OURS, WORKLOADS
from deploy.bench.load import Run

LATENCIES = {"time_to_first_token": "Time to first token", "inter_token_latency": "Between tokens"}


def print_run(run: Run) -> None:
    figures = run.figures()
    print(f"{len(run.timings)} requests in {run.seconds:.1f} s")
    print(f"{'Requests a second':<24}{figures['requests_per_second']:>10.2f}")
    print(f"{'Output tokens a second':<24}{run.tokens_per_second:>10.1f}")
    print(f"{'':<24}{'P50 ms':>10}{'P99 ms':>10}")
    for key, title in LATENCIES.items():
        print(f"{title:<24}" + "".join(f"{1e3 * s:>10.1f}" for s in figures.get(key, {}).values()))
    for error, count in run.errors.most_common(5):
        print(f"{count} failed: {error}")


def print_comparison(figures: dict[str, Any]) -> None:
    print(f"\n{'':<28}{'tokens/s':>9}{'Polyrank over it':>18}   rounds")
    for workload in WORKLOADS:
        print(workload)
        for system, (key, rates) in _rates(figures, workload).items():
            ratio = (
                f"{figures['polyrank_over'][key]:.2f}" if key in figures["polyrank_over"] else ""
            )
            each = " ".join(f"{rate:.1f}" for rate in rates if key)
            print(f"  {system:<26}{median(rates):>9.1f}{ratio:>18}   {each}")
    print(f"With adapters, Polyrank keeps {figures['adapters_over']['base']:.2f} of its speed")
    print(f"Its whole server peaked at {figures['peak_resident_bytes'] / 2**30:.2f} GiB")
    if peak := figures.get("machine"):
        print(
            f"The ceiling: {peak['flops'] / 1e9:.0f} GFLOP/s and {peak['bandwidth'] / 1e9:.1f} GB/s"
        )


def plot_run(run: Run, path: Path) -> None:
    figure = _figure(f"{run.tokens_per_second:.1f} output tokens a second")
    for axes, (key, title) in zip(figure.subplots(1, 2), LATENCIES.items(), strict=True):
        if seconds := run.latencies[key]:
            axes.ecdf([1e3 * latency for latency in seconds])
        axes.set(title=title, xlabel="milliseconds", ylabel="share at or below")
    figure.savefig(path)


def plot_comparison(figures: dict[str, Any], path: Path) -> None:
    figure = _figure(f"Output tokens a second on {figures['model']}")
    for axes, workload in zip(figure.subplots(1, 3, sharey=True), WORKLOADS, strict=True):
        medians = {
            system: median(rates) for system, (_, rates) in _rates(figures, workload).items()
        }
        colours = [{OURS: "tab:blue", CEILING: "0.85"}.get(system, "0.55") for system in medians]
        axes.bar_label(axes.barh([*medians], [*medians.values()], color=colours), fmt=" %.0f")
        axes.set(title=workload, xticks=[], frame_on=False, xmargin=0.2)
        axes.tick_params(left=False)
    axes.invert_yaxis()
    figure.savefig(path)


def _rates(figures: dict[str, Any], workload: str) -> dict[str, tuple[str, list[float]]]:
    """For one workload: system -> (its key in `CASES`, its tokens per second in each round).

    Polyrank comes first. The ceiling, if measured, comes last and has an empty key.
    """
    rates = {
        CASES[key].system: (key, rounds)
        for key, rounds in figures["tokens_per_second"].items()
        if CASES[key].workload == workload
    }
    ceiling = {CEILING: ("", [figures["ceiling"][workload]])} if "ceiling" in figures else {}
    return {OURS: rates[OURS]} | rates | ceiling


def _figure(title: str) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    figure.suptitle(title)
    return figure
