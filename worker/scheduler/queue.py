"""The order in which waiting sequences are admitted."""

from bisect import insort
from collections import Counter
from itertools import count

from worker.messages import Request
from worker.scheduler.sequence import QueueKey, Sequence

PRIORITY_TURNS = 1000  # one level of priority is worth this long a wait, so none starves


class WaitingQueue:
    """Adapters take turns: in each, every adapter with waiting sequences gets one admitted.

    So however many one adapter has queued, another's first goes in the next turn.
    """

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []  # the most urgent first
        self._turn, self._serials = 0, count()
        self._backlog: Counter[tuple[str | None, int]] = Counter()

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def digests(self) -> frozenset[str]:
        return frozenset(digest for digest, _ in self._backlog if digest)

    def place(self, request: Request) -> QueueKey:
        # A stream that was cut off elsewhere has had its wait.
        turn = self._turn + (0 if request.output else 1 + self._backlog[_line(request)])
        return QueueKey(turn + request.priority * PRIORITY_TURNS, next(self._serials), turn)

    def add(self, sequence: Sequence) -> None:
        insort(self.sequences, sequence)
        self._backlog[_line(sequence.request)] += 1

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        line = _line(sequence.request)
        self._backlog[line] -= 1
        if not self._backlog[line]:
            del self._backlog[line]

    def admit(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._turn = max(self._turn, sequence.order.turn)
        sequence.accepted = True

    def overflow(self, limit: int) -> list[Sequence]:
        """Those to turn away, which are the last: a flood's own, and not a newcomer."""
        if (excess := len(self.sequences) - limit) <= 0:
            return []
        return [sequence for sequence in self.sequences if not sequence.accepted][-excess:]


def _line(request: Request) -> tuple[str | None, int]:
    """A mixture queues as its first part, or each new scale would get a turn of its own."""
    parts = request.adapter.parts if request.adapter else ()
    return parts[0][0].digest if parts else request.digest, request.priority
