"""Decides whether tenants' requests are within `max_concurrency` and `tokens_per_minute`."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.control.messages import SILENCE_S
from cluster.tenants import Tenant

MINUTE_S = 60


@dataclass(frozen=True)
class LimitReport:
    """An ingress's state and its new requests. An ingress has one report under way at a time."""

    ingress: str
    open: Mapping[str, int]  # all of its admitted requests that have not ended, by tenant's name
    spent: Mapping[Tenant, int]  # tokens since its last report, beyond the admitted prompts
    # A request asks with 0 tokens to be opened, and once it is tokenized, for its prompts' tokens.
    asks: Sequence[tuple[Tenant, int]]


class Refusal(NamedTuple):
    cause: str
    retry_after_s: int
    is_busy: bool = False  # whether the end of any open request would lift it


class RateLimiter:
    """Sums the ingresses' reports. Each is complete, so a new limiter soon knows the open requests.

    `tokens_per_minute` is a token bucket of that size. An output is charged as it is made, and may
    leave the bucket in debt. `share` scales the limits, for an ingress that must decide alone.
    """

    def __init__(self, share: float = 1) -> None:
        self._share = share
        self._open: dict[str, tuple[float, Counter[str]]] = {}  # by ingress, with the report's time
        self._used: dict[str, tuple[float, float]] = {}  # by tenant: a time, and the tokens then

    def decide(self, report: LimitReport, now: float) -> list[Refusal | None]:
        """A verdict on each of the report's `asks`, where `None` admits it. `now` is in seconds."""
        self._open = {name: own for name, own in self._open.items() if now - own[0] < SILENCE_S}
        self._open[report.ingress] = now, Counter(report.open)
        for tenant, tokens in report.spent.items():
            self._spend(tenant, tokens, now)
        verdicts = []
        for tenant, tokens in report.asks:
            verdicts.append(refusal := self._refusal(tenant, tokens, now))
            if refusal is None:
                self._open[report.ingress][1][tenant.name] += not tokens
                self._spend(tenant, tokens, now)
        return verdicts

    def cancel_debts(self, tenants: Iterable[Tenant]) -> None:
        """Leave these tenants' buckets no worse than empty."""
        for tenant in (own for own in tenants if own.name in self._used):
            then, used = self._used[tenant.name]
            self._used[tenant.name] = then, min(used, (tenant.tokens_per_minute or 0) * self._share)

    def _refusal(self, tenant: Tenant, tokens: int, now: float) -> Refusal | None:
        if limit := tenant.tokens_per_minute:
            cause, size = f"the tenant's tokens_per_minute is {limit:,}", limit * self._share
            if (lacking := self._spend(tenant, 0, now) + min(tokens, size) - size) > 0:
                return Refusal(f"{cause}, and is used up", math.ceil(lacking / size * MINUTE_S))
        if not tokens and (limit := tenant.max_concurrency):
            count = sum(counts[tenant.name] for _, counts in self._open.values())
            if count >= max(1, int(limit * self._share)):
                return Refusal(
                    f"the tenant's max_concurrency is {limit:,}, and is reached", 1, True
                )
        return None

    def _spend(self, tenant: Tenant, tokens: int, now: float) -> float:
        """Refill the tenant's bucket, take `tokens`, and return how far from full it is."""
        if not tenant.tokens_per_minute:
            return 0
        then, used = self._used.get(tenant.name, (now, 0))
        refill = (now - then) * tenant.tokens_per_minute * self._share / MINUTE_S
        self._used[tenant.name] = now, (used := max(0, max(0, used - refill) + tokens))
        return used
