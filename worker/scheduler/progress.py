"""Tells a traced request what it waits for, so that even one that times out can be explained."""

from collections import defaultdict
from dataclasses import dataclass, field

from worker.messages import EngineCoreOutput, Phase, Progress
from worker.scheduler.sequence import Sequence


@dataclass
class PhaseTimer:
    """Adds up the seconds spent in each phase."""

    since: float
    phase: Phase = "queue"
    seconds: defaultdict[Phase, float] = field(default_factory=lambda: defaultdict(float))

    def enter(self, phase: Phase, time: float) -> None:
        self.seconds[self.phase] += time - self.since
        self.phase, self.since = phase, time


class ProgressReporter:
    def __init__(self) -> None:
        self._timers: dict[Sequence, PhaseTimer] = {}
        self._changed: dict[Sequence, None] = {}

    def enter(self, sequence: Sequence, phase: Phase, time: float) -> None:
        if sequence.request.traced and not sequence.generated:
            timer = self._timers.setdefault(sequence, PhaseTimer(time))
            if timer.phase != phase:
                timer.enter(phase, time)
                self._changed[sequence] = None

    def take(self, time: float) -> list[EngineCoreOutput]:
        """An output for each request whose phase has changed since the last call."""
        outputs = []
        for sequence in self._changed:
            (timer := self._timers[sequence]).enter(timer.phase, time)
            progress = Progress(timer.phase, timer.seconds["load"], timer.seconds["prefill"])
            outputs.append(EngineCoreOutput(sequence.request.id, progress=progress))
        self._changed.clear()
        return outputs

    def forget(self, sequence: Sequence) -> None:
        self._timers.pop(sequence, None)
        self._changed.pop(sequence, None)
