"""Reads the body of a request, as JSON or as a form with uploads."""

import base64
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from sennit.data.fields.image.image_files import open_image
from sennit.data.io.embedded import embedded_kind
from sennit.data.io.media import Media
from sennit.errors import BadSample, first_line, plural, quote
from sennit.serving.limits import Limits, Refusal, bad_request

Body = TypeVar("Body", bound=BaseModel)

_MOST_FORM_PARTS, _DEEPEST = 1000, 32
_LARGE_BODY = 100_000
"""Bytes from which a body is parsed in a thread, so that other requests go on meanwhile."""
_SHORTEST_PICTURE = 32


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_json(request: Request, shape: type[Body], limits: Limits, query: Mapping[str, object] = {}) -> Body:
    """`query` holds options that came in the address, which join those of the body."""
    content = await request.body()

    def parse() -> Body:
        try:
            value = json.loads(content)
        except (ValueError, RecursionError) as error:
            fix = "send JSON in UTF-8, or a multipart form."
            raise bad_request(f"the body is not JSON: {first_line(error)}.", fix) from None
        return checked(joined(query, value) if isinstance(value, dict) else value, shape, limits)

    return await run_in_threadpool(parse) if len(content) > _LARGE_BODY else parse()


def joined(query: Mapping[str, object], body: Mapping[str, object]) -> dict[str, object]:
    for key in query.keys() & body.keys():
        raise bad_request(f"{quote(key)} is both in the address and in the body.", "give it once.")
    return {**query, **body}


async def read_form(request: Request, limits: Limits, typed: Collection[str]) -> dict[str, Any]:
    """An upload becomes a data: URI, and a name that comes several times a list.

    `typed` names the parts that hold one text or number each. An upload there is read as UTF-8.
    """
    values: dict[str, list[str]] = {}
    parts = {"max_files": _MOST_FORM_PARTS, "max_fields": _MOST_FORM_PARTS, "max_part_size": limits.max_body_bytes}
    try:
        async with request.form(**parts) as form:
            for name, value in form.multi_items():
                if isinstance(value, UploadFile):
                    data = await value.read()
                    value = _as_text(name, data) if name in typed else f"data:;base64,{base64.b64encode(data).decode()}"
                if name in typed and name in values:
                    raise bad_request(f"the form has {quote(name)} more than once.", "send one row, or use JSON.")
                values.setdefault(name, []).append(value)
    except HTTPException as error:
        raise bad_request(f"the form cannot be read: {error.detail}", "send it as multipart/form-data.") from None
    return {name: listed if len(listed) > 1 else listed[0] for name, listed in values.items()}


def _as_text(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise bad_request(f"{quote(name)} takes text, and its file is not UTF-8.", "send the text itself.") from None


def checked(value: object, shape: type[Body], limits: Limits) -> Body:
    """Refuses a body of the wrong shape, or with too many rows or too large a picture."""
    try:
        body = shape.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = quote(".".join(map(str, first["loc"]))) if first["loc"] else "the body"
        cause = "it should be a JSON object" if first["type"] == "model_type" else first["msg"]
        raise bad_request(f"{where} is wrong: {cause[0].lower()}{cause[1:]}.", "see /docs for the form.") from None
    for key in ("rows", "input"):
        if isinstance(rows := getattr(body, key, None), list) and len(rows) > limits.max_rows:
            message = f"the request has {plural(len(rows), 'row')}, and the limit is {limits.max_rows:,}."
            raise Refusal(413, "limit-rows", message, "send them in several requests, or raise --max-rows.")
    for text in _long_texts(value):
        _require_few_pixels(text, limits.max_pixels)
    return body


def _long_texts(value: object, depth: int = 0) -> Iterator[str]:
    if depth > _DEEPEST:
        raise bad_request(f"the body is nested more than {_DEEPEST} levels deep.", "send rows as the model takes them.")
    if isinstance(value, str) and len(value) >= _SHORTEST_PICTURE:
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            if isinstance(item, str | Mapping | list):
                yield from _long_texts(item, depth + 1)


def _require_few_pixels(text: str, max_pixels: int) -> None:
    """Reads a picture's header. Any other fault is left for its row to report."""
    try:
        if re.match(r"\s*data:", text) or embedded_kind(text) == "image":
            media = Media.of(text, "")
            if media.data is not None:
                open_image(media.data, max_pixels, media)
    except Exception as error:  # A damaged file can fail in any way.
        if isinstance(error, BadSample) and (finding := error.findings[0]).code == "limit-pixels":
            raise Refusal(413, finding.code, finding.message, "shrink it, or raise --max-pixels.") from None
