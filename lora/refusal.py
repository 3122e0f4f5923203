"""The one way in which an adapter is turned away."""

SHOWN = 6


class RefusedError(ValueError):
    """An adapter cannot be served as PEFT would serve it. Holds every reason found."""

    def __init__(self, *reasons: str) -> None:
        super().__init__(*reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        hidden = len(self.reasons) - SHOWN
        return "; ".join(self.reasons[:SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")
