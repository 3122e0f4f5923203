"""Who sent a request, and all that it may see of adapters, traffic and usage.

No router is given the registry or the usage ledger. A route reaches them only through its `View`
argument, so it cannot show one tenant what is another's.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, NamedTuple

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from cluster.adapters.names import Entry
from cluster.adapters.registry import AdapterRegistry
from cluster.api.errors import ApiError
from cluster.config import ServiceConfig
from cluster.control.messages import Asked
from cluster.generation.request import GenerationRequest
from cluster.state.usage import Table, UsageLedger
from cluster.tenants import NO_TENANT, Tenant

# Puts the key into the OpenAPI document. `AccessMiddleware` is what checks it.
BEARER = HTTPBearer(scheme_name="key", description="An API key or an admin key", auto_error=False)


class Caller(NamedTuple):
    """`AccessMiddleware` stores it in `request.state.caller`."""

    cache_scope: str  # cached prefixes are shared only within it: a tenant, or else one key
    tenant: Tenant = NO_TENANT
    is_admin: bool = False  # whether it has the server's admin key
    all_tenants: tuple[str, ...] | None = None  # their names, if the caller sees what is theirs
    author: str = ""  # how the log names it, if it may change adapters

    @classmethod
    def of(cls, tenant: Tenant) -> "Caller":
        return cls(f"tenant {tenant.name}", tenant)


ANYONE = Caller("anyone")


class CallerView:
    """One request's access to the service's data."""

    def __init__(
        self, caller: Caller, config: ServiceConfig, registry: AdapterRegistry, ledger: UsageLedger
    ) -> None:
        self.caller, self.registry = caller, registry.of(caller.tenant).by(caller.author)
        self._config, self._ledger, self._sees_all = config, ledger, caller.all_tenants is not None

    def as_own(self, request: GenerationRequest) -> GenerationRequest:
        """The request with the caller's tenant. Raises `ApiError` for a forbidden priority."""
        caller = self.caller
        if request.priority < 0 and not (caller.is_admin or self._config.access.allow_priority):
            remedy = "send the admin key; or the server needs --allow-priority"
            raise ApiError(f"to go ahead of others, {remedy}", "priority", 403)
        return replace(request, tenant=caller.tenant, cache_scope=caller.cache_scope)

    async def entries(self) -> list[Entry]:
        if self._sees_all:
            return await self.registry.entries_of_all_tenants()
        return (await self.registry.names()).entries()

    def label(self, entry: Entry) -> str:
        """An adapter's name where no field tells whose it is."""
        return f"{entry.tenant}/{entry.name}" if self._sees_all and entry.tenant else entry.name

    def traffic(self, rates: Mapping[Asked, float], entries: list[Entry]) -> dict[str, float]:
        """The caller's own traffic, by label. `entries` are the caller's."""
        labels = {(entry.tenant, entry.name): self.label(entry) for entry in entries}
        traffic = defaultdict[str, float](float)
        for (tenant, name), rate in rates.items():
            label = labels.get((tenant, name)) or labels.get(("", name))
            if label and self._sees(tenant):
                traffic[label] += rate
        return traffic

    async def usage(self, since: float, until: float) -> Table:
        table = await self._ledger.totals(since, until)
        return {key: totals for key, totals in table.items() if self._sees(key[0])}

    def _sees(self, tenant: str) -> bool:
        return self._sees_all or tenant == self.caller.tenant.name


async def _view(request: Request) -> CallerView:
    view: CallerView = request.app.state.view_for(request.state.caller)
    return view


View = Annotated[CallerView, Depends(_view)]
