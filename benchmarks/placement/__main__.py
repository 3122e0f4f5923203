"""The command line: `python -m benchmarks.placement simulate | ablate | fit | check`.

`simulate` compares routing policies on a simulated cluster, and `ablate` takes our policy's rules
out in turn. `fit` measures the engine and writes a CPU's cost model, and `check` compares the
simulator with two real replicas.
"""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

from benchmarks.placement import reality, scale
from benchmarks.placement.ablation import ablate
from benchmarks.placement.costs import FITTED, Costs, fit
from benchmarks.placement.hardware import Gpu
from benchmarks.placement.workload import SCENARIOS, Scenario, pooled
from cluster.config import Routing
from deploy.bench.workload import MODEL


def simulate(scenario: Scenario, guess: float) -> None:
    """Print each policy's highest sustainable request rate, and its loads and prefix hits there."""
    rows = {}
    for tunings in [scale.OURS], *scale.RIVALS:
        policy, outcome = scale.best_tuning(scenario, tunings, guess)
        rows[policy.name], guess = outcome, outcome.rate
    if isinstance(scenario.machine.costs, Gpu):
        for name, unlimited in ("Pooled", False), ("Pooled, with unlimited memory", True):
            rows[name] = scale.highest_rate(pooled(scenario, unlimited), scale.LEAST_LOADED, guess)
    print(f"\nSimulated, with P99 latency within {scenario.p99_s:g} s")
    print(f"{'policy':<40}{'requests/s':>12}{'loads':>8}{'cached':>8}")
    for name, outcome in rows.items():
        print(f"{name:<40}{outcome.rate:>12.1f}{outcome.loads:>8.1%}{outcome.cached:>8.1%}")


def show_ablation(scenario: Scenario, guess: float) -> None:
    """Print the outcome without each rule, at the highest rate that the whole policy sustains."""
    rate = scale.highest_rate(scenario, scale.OURS, guess).rate
    print(f"\nSimulated, at {rate:.1f} requests/s")
    print(f"{'without':<28}{'P99, s':>8}{'loads':>8}{'cached':>8}")
    for rule, outcome in ablate(scenario, rate):
        print(f"{rule:<28}{outcome.p99_s:>8.2f}{outcome.loads:>8.1%}{outcome.cached:>8.1%}")


def check(costs: Costs) -> None:
    """Print measured and predicted results for each routing policy, twice, in ABBA order."""
    policies: list[Routing] = ["placement", "least-loaded", "least-loaded", "placement"]
    rows = [(p, reality.measure(MODEL, costs, p), reality.predict(costs, p)) for p in policies]
    print(f"\n{'policy':<14}{'tokens/s':>10}{'predicted':>11}{'loads':>8}{'predicted':>11}")
    for policy, real, predicted in rows:
        rates = f"{real.tokens_per_second:>10.1f}{predicted.tokens_per_second:>11.1f}"
        print(f"{policy:<14}{rates}{real.loads:>8}{predicted.loads:>11}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.placement")
    parser.add_argument("job", choices=["simulate", "ablate", "fit", "check"])
    parser.add_argument("--scenario", choices=SCENARIOS, default="8b")
    parser.add_argument("--seed", type=int, default=1, help="the policy was tuned on seed 0")
    parser.add_argument(
        "--rate", type=float, default=200, help="where the search for a rate starts"
    )
    parser.add_argument("--costs", type=Path, default=FITTED, help="the file that `fit` writes")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("polyrank").setLevel(logging.INFO)
    scenario = replace(SCENARIOS[arguments.scenario], seed=arguments.seed)
    match arguments.job:
        case "simulate":
            simulate(scenario, arguments.rate)
        case "ablate":
            show_ablation(scenario, arguments.rate)
        case "fit":
            arguments.costs.write_text(json.dumps(fit(MODEL)._asdict(), indent=2) + "\n")
            print(arguments.costs.read_text())
        case "check":
            check(Costs.read(arguments.costs))


if __name__ == "__main__":
    main()
