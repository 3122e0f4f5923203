"""Every failure as OpenAI's error object, or on Anthropic's routes as theirs."""

import json
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from cluster.adapters.names import SharedAdapterError, UnknownModelError
from cluster.control.messages import OverloadedError, RateLimitError, UnavailableError
from cluster.errors import ContextLengthError, EngineError, InvalidRequestError
from cluster.state.storage import StateError
from lora.checkpoint.refusal import RefusedError

RETRY_AFTER_S = 1
ANTHROPIC_TYPES = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error",
    413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error",
}  # fmt: skip


class ApiError(InvalidRequestError):
    """A failure that only the HTTP layer knows of, with its status code."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message, param)
        self.status = status


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that report an exception."""
    message, param, code = str(error), None, None
    match error:
        case ApiError():
            status, param = error.status, error.param
        case ContextLengthError():
            status, param, code = 400, error.param, "context_length_exceeded"
        case InvalidRequestError():
            status, param = 400, error.param
        case EngineError():
            status = 500
        case RefusedError():
            status, code, message = 400, "adapter_refused", f"the adapter is refused: {error}"
        case UnknownModelError():
            status, code = 404, "model_not_found"
        case SharedAdapterError():
            status = 403
        case RateLimitError():
            status, code = 429, "rate_limit_exceeded"
        case OverloadedError():
            status, code = 429, "queue_full"
        case UnavailableError() | StateError():
            status = 503
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestValidationError():
            return describe(first_problem(error.errors(), skip=1))  # each path begins with "body"
        case _:
            status, message = 500, "internal error; the server's log has the cause"
    kind = "invalid_request_error" if status < 500 else "server_error"
    problem = Problem(message=message, type=kind, param=param, code=code)
    return status, ErrorBody(error=problem).model_dump()


def describe_as_anthropic(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = describe(error)
    kind = ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Anthropic's clients know an overflow by these words.
    opening = "prompt is too long: " if isinstance(error, ContextLengthError) else ""
    problem = {"type": kind, "message": opening + body["error"]["message"]}
    return status, {"type": "error", "error": problem}


def route_path(scope: Scope) -> str:
    """A request's path, without the prefix under which the service is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def error_response(error: Exception, scope: Scope) -> Response:
    is_anthropic = route_path(scope).startswith("/v1/messages")
    status, body = (describe_as_anthropic if is_anthropic else describe)(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    wait_s = error.retry_after_s if isinstance(error, RateLimitError) else RETRY_AFTER_S
    headers |= {"Retry-After": str(wait_s)} if status == 429 else {}
    if isinstance(error, RateLimitError) and not error.can_pass:
        headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's clients obey this
    return Response(json.dumps(body), status, headers, media_type="application/json")


def report_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope)

    for kind in (
        RefusedError, UnknownModelError, UnavailableError, StateError, HTTPException,
        RequestValidationError, InvalidRequestError, EngineError, SharedAdapterError, Exception,
    ):  # fmt: skip
        app.add_exception_handler(kind, respond)


def first_problem(problems: Sequence[Any], skip: int = 0) -> InvalidRequestError:
    """The first of pydantic's errors. `skip` leading items of its path are left out."""
    # Where a field takes a text or a list, that a list is not a text says nothing.
    problem = next((own for own in problems if own["loc"][-1:] != ("str",)), problems[0])
    path, message = problem["loc"][skip:], problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "json_invalid":
        path, message = (), f"the body is not valid JSON: {problem['ctx']['error']}"
    elif not path and problem["type"] != "value_error":
        message = "the body must be a JSON object, sent as Content-Type: application/json"
    elif problem["type"] == "extra_forbidden":
        message = "this field is not supported"
    path = [name for name in path if not str(name).startswith("list[")]  # a union's member
    if not path:
        return InvalidRequestError(message)
    return InvalidRequestError(f"{'.'.join(map(str, path))[:200]}: {message}", str(path[0])[:200])
