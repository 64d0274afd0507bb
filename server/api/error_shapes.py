"""Every failure, in the error shape of the dialect that was spoken."""

from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from server.api.wire import json_response
from server.errors import ApiError

HANDLED_ERRORS = (ApiError, RequestValidationError, HTTPException, RecursionError, Exception)


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "api_error"
    kind = "not_found_error" if error.status == 404 else kind
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


async def error_response(request: Request, error: Exception) -> Response:
    headers = None
    match error:
        case ApiError():
            failure = error
        case RequestValidationError():
            failure = _first_invalid_field(error)
        case HTTPException():
            reason = f"{error.detail}: {request.method} {request.url.path}"
            failure, headers = ApiError(reason, status=error.status_code), error.headers
        case RecursionError():
            failure = ApiError("The body is nested too deeply.")
        case _:
            failure = ApiError("The server failed. Its log has the cause.", status=500)
    shape = anthropic_error if request.url.path.startswith("/v1/messages") else openai_error
    return json_response(shape(failure), failure.status, headers)


def _first_invalid_field(error: RequestValidationError) -> ApiError:
    first = error.errors()[0]
    _, *path = first["loc"]
    if first["type"] == "json_invalid":
        return ApiError(f"The body is not JSON: {first['ctx']['error']} at character {path[0]}.")
    if not path:
        return ApiError("The body must be a JSON object.")
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}" for step in path if step != "[key]"
    )
    param = "".join(steps).removeprefix(".")
    return ApiError(f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param)
