"""JSON that any client can parse. Errors have the shape that OpenAI's clients read."""

import json

from starlette.responses import Response

from sennit.errors import SennitError
from sennit.serving.limits import Refusal

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def as_json(value: object) -> str:
    """NaN and the infinities, which JSON lacks, become null."""
    try:
        return json.dumps(value, allow_nan=False, default=str)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda name: None))


def json_response(value: object, status: int = 200) -> Response:
    return Response(as_json(value), status, _HEADERS.get(status), "application/json")


def status_of(error: SennitError) -> int:
    if isinstance(error, Refusal):
        return error.status
    code = error.findings[0].code
    return 500 if code in ("model-failed", "out-of-memory") else 413 if code.startswith("limit-") else 400


def error_body(error: SennitError) -> dict[str, object]:
    finding = error.findings[0]
    kind = "server_error" if status_of(error) >= 500 else "invalid_request_error"
    message = finding.message + (f" Fix: {finding.fix}" if finding.fix else "")
    return {"error": {"message": message, "type": kind, "code": finding.code}}


def error_response(error: SennitError) -> Response:
    return json_response(error_body(error), status_of(error))
