"""The exception raised for any adapter that fails validation."""

MAX_REASONS_SHOWN = 6  # The most reasons that an error message spells out


class RefusedError(ValueError):
    """An adapter cannot be served with the results that PEFT gives. `args` lists the reasons."""

    def __str__(self) -> str:
        hidden = len(self.args) - MAX_REASONS_SHOWN
        return "; ".join(self.args[:MAX_REASONS_SHOWN]) + f"; and {hidden} more" * (hidden > 0)
