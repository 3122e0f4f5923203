"""The one way in which an adapter is turned away."""

SHOWN = 6


class RefusedError(ValueError):
    """An adapter cannot be served as PEFT would serve it. Its arguments are all the reasons."""

    def __str__(self) -> str:
        hidden = len(self.args) - SHOWN
        return "; ".join(self.args[:SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")
