"""Errors, in the body that OpenAI's clients expect."""

import contextlib
import json
import logging
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(body, allow_nan=False), status, headers, "application/json")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {
            "error": {"message": message[:1000], "type": kind, "param": param, "code": code}
        }

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body, self.status, headers or _HEADERS.get(self.status))


def api_error(error: BaseException) -> ApiError:
    """Anything unforeseen is a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        # Of the kinds that a field may have, the one that got furthest was probably meant.
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        if problem["type"] == "json_invalid" or len(problem["loc"]) == 1:
            return ApiError(400, "the body must be a JSON object, sent as application/json")
        path = ".".join(str(x)[:100] for x in problem["loc"][1:] if not _names_a_kind(x))
        cause = (
            "Regard does not have it" if problem["type"] == "extra_forbidden" else problem["msg"]
        )
        return ApiError(400, f"{path}: {cause}", path)
    return ApiError(500, f"the server failed with {type(error).__name__}")


def _names_a_kind(step: Any) -> bool:
    return isinstance(step, str) and ("[" in step or step in ("str", "int", "constrained-str"))


def log_failure(error: BaseException) -> None:
    """Without its message, which could quote a prompt."""
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("regard").error("A request failed with %s:\n%s", type(error).__name__, where)


def as_refusal(error: BaseException, param: str | None = None) -> BaseException:
    """The library refuses bad input with these two types."""
    if not isinstance(error, (ValueError, TypeError)):
        return error
    message = str(error).removeprefix("generate: ")
    code = "context_length_exceeded" if "the model's window" in message else None
    return ApiError(400, message, param, code)


@contextlib.contextmanager
def refusing(param: str | None = None) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise as_refusal(error, param) from None
