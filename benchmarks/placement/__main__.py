"""The command line: `python -m benchmarks.placement fit | simulate | check`.

`fit` measures the engine and writes the cost model, `simulate` compares routing policies on a large
simulated cluster, and `check` compares the simulator with two real replicas.
"""

import argparse
import json
import logging
import math
from pathlib import Path

from benchmarks.placement import reality, scale
from benchmarks.placement.costs import Costs, fit
from cluster.config import Routing
from deploy.bench.workload import MODEL

FITTED = Path(__file__).with_name("costs.json")


def simulate(scenario: scale.Scenario) -> None:
    """Print each policy's highest sustainable request rate, and how often it loads an adapter."""
    best = scale.best_tunings(scenario)
    if not best.keys() >= {scale.OURS, "Least loaded"}:
        raise SystemExit(f"Some policies keep P99 within {scenario.p99_s:g} s at no rate")
    # Compare adapter loads at one common request rate. At a higher rate, the unavoidable first load
    # of each adapter is spread over more requests, which would favour the faster policy.
    rate = max(outcome.rate for name, (_, outcome) in best.items() if name != scale.OURS)
    print(f"\nSimulated, with P99 latency within {scenario.p99_s:g} s")
    print(f"{'policy':<36}{'requests/s':>12}{f'loads in 100 requests at {rate:.1f}/s':>36}")
    for policy, outcome in best.values():
        common = scale.simulate(scenario, policy, rate)
        loads = "overloaded" if math.isnan(common.loads) else f"{100 * common.loads:.1f}"
        print(f"{' '.join(policy[:2]):<36}{outcome.rate:>12.1f}{loads:>36}")
    ideal = scale.highest_rate(scale.without_adapters(scenario), best["Least loaded"][0], rate)
    limit = f"{ideal.rate if ideal else rate:>12.1f}{100 * common.first_uses:>36.1f}"
    print(f"{'The limit of any policy':<36}{limit}")
    print(f"The slowest planning round took {best[scale.OURS][1].slowest_round_s:.2f} s")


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
    parser.add_argument("job", choices=["fit", "simulate", "check"])
    parser.add_argument("--costs", type=Path, default=FITTED, help="the file that `fit` writes")
    parser.add_argument("--p99", type=float, default=20, help="the bound on latency, in seconds")
    parser.add_argument("--zipf", type=float, default=scale.Scenario.zipf, help="its exponent")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("polyrank").setLevel(logging.INFO)
    if arguments.job == "fit":
        arguments.costs.write_text(json.dumps(fit(MODEL)._asdict(), indent=2) + "\n")
        print(arguments.costs.read_text())
        return
    costs = Costs(**json.loads(arguments.costs.read_text()))
    if arguments.job == "simulate":
        simulate(scale.Scenario(costs, arguments.p99, zipf=arguments.zipf))
    else:
        check(costs)


if __name__ == "__main__":
    main()
