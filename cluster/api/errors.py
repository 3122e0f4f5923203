"""Every failure as OpenAI's error object."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from cluster.adapters.registry import UnknownModelError
from cluster.control.messages import OverloadedError, UnavailableError
from cluster.errors import EngineError, InvalidRequestError
from cluster.state.storage import StateError
from lora.checkpoint.refusal import RefusedError

RETRY_AFTER_S = 1


class ApiError(Exception):
    """A failure that only the HTTP layer knows of, with its status code."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status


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
        case InvalidRequestError():
            status, param = 400, error.param
        case EngineError():
            status = 500
        case RefusedError():
            status, code, message = 400, "adapter_refused", f"the adapter is refused: {error}"
        case UnknownModelError():
            status, code = 404, "model_not_found"
        case OverloadedError():
            status, code = 429, "queue_full"
        case UnavailableError() | StateError():
            status = 503
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestValidationError():
            status, (message, param) = 400, _first_problem(error)
        case _:
            status, message = 500, "internal error; the server's log has the cause"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, ErrorBody(
        error=Problem(message=message, type=kind, param=param, code=code)
    ).model_dump()


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    headers |= {"Retry-After": str(RETRY_AFTER_S)} if status == 429 else {}
    return Response(json.dumps(body), status, headers, media_type="application/json")


def report_errors(app: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (
        ApiError, RefusedError, UnknownModelError, UnavailableError, StateError, HTTPException,
        RequestValidationError, InvalidRequestError, EngineError, Exception,
    ):  # fmt: skip
        app.add_exception_handler(kind, respond)


def _first_problem(error: RequestValidationError) -> tuple[str, str | None]:
    problem = error.errors()[0]
    path, message = problem["loc"][1:], problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "json_invalid":
        return f"the body is not valid JSON: {problem['ctx']['error']}", None
    if not path and problem["type"] != "value_error":
        return "the body must be a JSON object, sent as Content-Type: application/json", None
    if not path:
        return message, None
    if problem["type"] == "extra_forbidden":
        message = "this field is not supported"
    return f"{'.'.join(map(str, path))[:200]}: {message}", str(path[0])[:200]
