"""Every failure in OpenAI's error shape."""

from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from server.errors import ApiError

HANDLED_ERRORS = (ApiError, RequestValidationError, HTTPException, Exception)


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    # A message may quote the request, and so half an emoji, which UTF-8 cannot carry.
    message, param = (t and t.encode(errors="replace").decode() for t in (str(error), error.param))
    return {"error": {"message": message, "type": kind, "param": param, "code": error.code}}


async def error_response(request: Request, error: Exception) -> JSONResponse:
    headers = None
    match error:
        case ApiError():
            failure = error
        case RequestValidationError():
            failure = _first_invalid_field(error)
        case HTTPException():
            reason = f"{error.detail}: {request.method} {request.url.path}"
            failure, headers = ApiError(reason, status=error.status_code), error.headers
        case _:
            failure = ApiError("The server failed. Its log has the cause.", status=500)
    return JSONResponse(error_body(failure), failure.status, headers)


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
