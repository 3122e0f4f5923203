"""Errors that end one request. Each API dialect reports them in its own form."""


class InvalidRequestError(ValueError):
    """The request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(RuntimeError):
    """An engine failed on a valid request, for a reason that its caller may be told."""
