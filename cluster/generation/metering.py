"""Counts what each request uses, for the usage ledger and for its tenant's limits.

An ingress does the counting because it sees each token once, also across a failover.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.generation.admission import Admission
from cluster.generation.request import GenerationRequest
from cluster.state.usage import Totals, UsageLedger
from worker.messages import EngineCoreOutput, Request


class Metering(NamedTuple):
    """What an ingress's requests are counted in."""

    ledger: UsageLedger
    admission: Admission


class RequestMeter:
    """Counts one request as its response's `usage` does. `choices` are its engine requests."""

    def __init__(
        self, metering: Metering, request: GenerationRequest, choices: Sequence[Request]
    ) -> None:
        self._ledger, self._admission = metering
        self._request, self._choices = request, choices
        self._prompt_tokens = sum(len(choice.prompt) for choice in choices[:: request.n])
        self._started, self._names = set[int](), set[str]()  # the choices and models with output

    async def take_prompts(self) -> None:
        """Charge the prompts to the tenant's limits. Raises `RateLimitError`."""
        await self._admission.take_prompts(self._request.tenant, self._prompt_tokens)

    def refund_if_unstarted(self) -> None:
        if not self._started:
            self._admission.spend(self._request.tenant, -self._prompt_tokens)

    def count(self, index: int, output: EngineCoreOutput) -> None:
        """Count one output of a choice, which is no error."""
        choice, tenant = self._choices[index], self._request.tenant
        tokens = int(output.token >= 0 and self._request.max_tokens != 0)
        used = Totals(int(choice.name not in self._names), completion_tokens=tokens)
        if index not in self._started and index % self._request.n == 0:
            used = used.plus(Totals(0, len(choice.prompt), output.cached_tokens))
        self._started.add(index)
        self._names.add(choice.name)
        self._ledger.add(tenant.name, choice.name, used)
        self._admission.spend(tenant, tokens)
