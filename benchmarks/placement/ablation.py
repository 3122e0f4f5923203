"""Takes each rule of the production policy out in turn, by patching the constant behind it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

from benchmarks.placement.scale import OURS, Outcome, simulate
from benchmarks.placement.workload import Scenario

CUTOFF = 1.5  # a run is cut short once its P99 is so many times the limit
# By rule, the values that turn it off, by their names in `cluster.control`.
RULES: dict[str, dict[str, object]] = {
    "Nothing": {},
    "Adapters in the batch": {"routing.SEQUENCE_PAGES": math.inf},
    "Queue": {"routing.WAITING_COST": 0},
    "Off route": {"routing.OFF_ROUTE_COST": 0},
    "Load": {"routing.LOAD_COST": 0},
    "Load by size": {"routing.LOAD_PAGES": math.inf},
    "Prefix": {"routing.BLOCK_GAIN": 0},
    "Prefix cap": {"routing.MAX_GAIN": math.inf},
    "Growth with the batch": {"routing.SMALL_BATCH": math.inf},
    "More copies": {"placement.COPY_LOAD": math.inf, "placement.SHRINK_LOAD": math.inf},
    "Moves": {"placement.MOVES_PER_REPLICA": 0},
    "Noise": {"demand.DEVIATIONS": 0},
    "Requests per byte": {"controller.PLANNED_SHARE": 10**6, "placement.MAX_ADAPTERS": math.inf},
    "Load before routing": {
        "controller.PlacementController._routes_for": lambda _, digest, planned: tuple(planned)
    },
    "The whole plan": {"controller.LISTENING_ROUNDS": math.inf},
}


def ablate(scenario: Scenario, rate: float) -> Iterator[tuple[str, Outcome]]:
    """Each rule, with the outcome at `rate` without it."""
    patient = replace(scenario, p99_s=CUTOFF * scenario.p99_s)
    for rule, values in RULES.items():
        with ExitStack() as patches:
            for name, value in values.items():
                patches.enter_context(patch(f"cluster.control.{name}", value))
            outcome = simulate(patient, OURS, rate)
        yield rule, outcome
