"""An ingress's side of the tenants' limits: it asks a `RateLimiter` before each request."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from cluster.control.messages import ROUND_S, RateLimitError
from cluster.control.rate_limits import MINUTE_S, LimitReport, RateLimiter, Refusal
from cluster.tenants import Tenant

# A client may send its next request to another ingress before this one has reported the end of the
# last. So a refusal for concurrency is checked once more, after this many seconds.
RECHECK_S = 0.1

# Asks the `RateLimiter` that all ingresses share. It gives `None` if that does not answer.
AskShared = Callable[[LimitReport], Awaitable[list[Refusal | None] | None]]


@dataclass(eq=False)
class _Ticket:
    tenant: Tenant
    tokens: int = 0  # as in `LimitReport.asks`
    verdict: asyncio.Future[Refusal | None] = field(default_factory=asyncio.Future)


class Admission:
    """Use it from one event loop. A tenant with no limits costs nothing.

    While `ask_shared` gives no answer, each of the `ingresses` allows its part of every limit.
    """

    def __init__(self, ask_shared: AskShared | None = None, ingresses: int = 1) -> None:
        self._ask_shared, self._own = ask_shared, RateLimiter(1 / ingresses)
        self._id, self._spent = secrets.token_hex(8), Counter[Tenant]()
        self._asking: list[_Ticket] = []
        self._open: set[_Ticket] = set()
        self._has_news = asyncio.Event()
        self._reporter: asyncio.Task[None] | None = None

    async def open(self, tenant: Tenant, held: ExitStack) -> None:
        """Count a request as open until `held` closes. Raises `RateLimitError`."""
        if not (tenant.max_concurrency or tenant.tokens_per_minute):
            return
        held.callback(self._close, ticket := _Ticket(tenant))
        refusal = await self._ask(ticket)
        if refusal and refusal.is_busy and self._ask_shared:
            await asyncio.sleep(RECHECK_S)
            held.callback(self._close, ticket := _Ticket(tenant))
            refusal = await self._ask(ticket)
        if refusal:
            raise RateLimitError(refusal.cause, refusal.retry_after_s)

    async def take_prompts(self, tenant: Tenant, tokens: int) -> None:
        """Charge the prompts of an open request. Raises `RateLimitError`."""
        if not (limit := tenant.tokens_per_minute):
            return
        if tokens > limit:
            cause = f"the tenant's tokens_per_minute is {limit:,}, and the prompt has {tokens:,}"
            raise RateLimitError(cause, MINUTE_S, can_pass=False)
        if refusal := await self._ask(_Ticket(tenant, tokens)):
            raise RateLimitError(refusal.cause, refusal.retry_after_s)

    def spend(self, tenant: Tenant, tokens: int) -> None:
        """Charge an open request's output. A negative count is a refund."""
        if tenant.tokens_per_minute:
            self._spent[tenant] += tokens

    async def _ask(self, ticket: _Ticket) -> Refusal | None:
        self._asking.append(ticket)
        self._report_soon()
        return await ticket.verdict

    def _close(self, ticket: _Ticket) -> None:
        if ticket in self._open:
            self._open.remove(ticket)
            self._report_soon()

    def _report_soon(self) -> None:
        self._has_news.set()
        if self._reporter is None or self._reporter.done():
            self._reporter = asyncio.create_task(self._report_while_busy())

    async def _report_while_busy(self) -> None:
        """Report at each change, and every round, so that open requests are not forgotten."""
        while self._has_news.is_set() or self._open:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), ROUND_S)
            self._has_news.clear()
            await self._report()

    async def _report(self) -> None:
        tickets, self._asking, spent, self._spent = self._asking, [], self._spent, Counter()
        counts = Counter(ticket.tenant.name for ticket in self._open)
        report = LimitReport(self._id, counts, spent, [(t.tenant, t.tokens) for t in tickets])
        verdicts = self._own.decide(report, time.monotonic())
        if self._ask_shared and (shared := await self._ask_shared(report)) is not None:
            verdicts = shared
            # This ingress may rightly have used more than its part, which must not count against
            # the tenant when the shared limiter fails.
            self._own.cancel_debts([*spent, *(ticket.tenant for ticket in tickets)])
        for ticket, refusal in zip(tickets, verdicts, strict=True):
            if ticket.verdict.cancelled():  # its caller has gone, so the next report leaves it out
                self._has_news.set()
                continue
            if refusal is None and not ticket.tokens:
                self._open.add(ticket)
            ticket.verdict.set_result(refusal)
