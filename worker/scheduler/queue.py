"""The order in which one tenant's waiting sequences are admitted."""

from bisect import insort
from collections import Counter
from itertools import count

from worker.messages import Request
from worker.scheduler.sequence import QueueKey, Sequence

# One priority level equals this many turns of waiting. A low-priority request therefore gets ahead
# of new high-priority ones eventually, and cannot starve.
PRIORITY_TURNS = 1000


class WaitingQueue:
    """A round-robin queue over adapters, with the base model counted as one adapter.

    A turn is one round, in which each adapter with waiting sequences has one admitted. So however
    many sequences one adapter has queued, another adapter's first sequence gets the next turn.
    """

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []  # the most urgent first
        self._turn, self._serials = 0, count()  # the latest turn admitted; arrival numbers
        # The number of waiting sequences for each (adapter digest, priority).
        self._backlog: Counter[tuple[str | None, int]] = Counter()

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def digests(self) -> frozenset[str]:
        """Digests of the adapters with waiting sequences. A mixture counts as its first part."""
        return frozenset(digest for digest, _ in self._backlog if digest)

    def key_for(self, request: Request) -> QueueKey:
        """Compute a new request's sort key, which the sequence keeps if it is preempted."""
        # A request with output has already queued on another replica, so it joins the current turn.
        turn = self._turn + (0 if request.output else 1 + self._backlog[_queue_group(request)])
        return QueueKey(turn + request.priority * PRIORITY_TURNS, next(self._serials), turn)

    def add(self, sequence: Sequence) -> None:
        insort(self.sequences, sequence)
        self._backlog[_queue_group(sequence.request)] += 1

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        group = _queue_group(sequence.request)
        self._backlog[group] -= 1
        if not self._backlog[group]:
            del self._backlog[group]

    def admit(self, sequence: Sequence) -> None:
        """Remove a sequence that starts to run, and advance the current turn to the sequence's."""
        self.remove(sequence)
        self._turn = max(self._turn, sequence.order.turn)
        sequence.accepted = True


def _queue_group(request: Request) -> tuple[str | None, int]:
    """The (adapter digest, priority) group within which a request queues in arrival order.

    A mixture counts as its first part. Otherwise each new set of mixture weights would be a new
    adapter with a turn of its own.
    """
    parts = request.adapter.parts if request.adapter else ()
    return parts[0][0].digest if parts else request.digest, request.priority
