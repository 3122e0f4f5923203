"""Errors that end one request. Each API dialect reports them in its own form."""


class InvalidRequestError(ValueError):
    """The request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """The request has too many tokens. Clients such as LiteLLM know it by its first words."""

    def __init__(self, limit: int, cause: str, param: str) -> None:
        super().__init__(f"This model's maximum context length is {limit} tokens. {cause}", param)


class EngineError(RuntimeError):
    """An engine failed on a valid request, for a reason that its caller may be told."""
