"""The routes `/predict` and `/search`."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from sennit.api.prediction import Predictor, Result
from sennit.data.io.media import Media
from sennit.data.sources.objects import HeldRows
from sennit.errors import Place, SennitError, listing, quote
from sennit.serving.columns import Column, columns_of
from sennit.serving.limits import bad_request
from sennit.serving.requests import checked, is_form, joined, read_form, read_json
from sennit.serving.responses import json_response
from sennit.serving.service import Service

NumberedRow = tuple[dict[str, Any], int]
"""A row with its place in its request, from 1."""

_TYPED = ("text", "number", "category", "date")


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    task: str | None = None
    """The set to predict for, if the model has several."""
    top_k: Annotated[int, Field(ge=1)] | None = None
    """Also list this many of the likeliest labels or answers."""
    labels: Annotated[list[str], Field(min_length=1, max_length=1000)] | None = None
    """For a contrastive model: labels to choose from for each picture."""


class Prediction(Options):
    rows: list[Any]


class Search(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    text: str | None = None
    image: str | None = None
    """A picture to search by, as a data: URI, in place of `text`."""
    top: Annotated[int, Field(ge=1, le=1000)] = 10


class _RequestRows(HeldRows):
    is_one_table = False  # One client's numbers must not decide how another's are read.


def routes(service: Service) -> APIRouter:
    router, limits = APIRouter(), service.limits
    columns = [column for predictor in service.predictors.values() for column in columns_of(predictor)]
    typed = {column.name for column in columns if column.kind in _TYPED}
    options_in_forms = Options.model_fields.keys() - {column.name for column in columns}

    @router.post("/predict", summary="A result for each row, in order", openapi_extra=_predict_schema(service))
    async def predict(request: Request) -> Response:
        """A row that cannot be used gets an `error`. A form is one row. Options may also go into the query."""
        query = _as_options(request.query_params)
        if is_form(request):
            row = await read_form(request, limits, typed | options_in_forms)
            query = joined(query, _as_options({key: row.pop(key) for key in options_in_forms & row.keys()}))
            body = await run_in_threadpool(checked, joined(query, {"rows": [row]}), Prediction, limits)
        else:
            body = await read_json(request, Prediction, limits, query)
        predictor = service.whole.for_task(body.task)
        if body.labels and not predictor.can_embed:
            raise bad_request("this model has its own labels, and takes no others.", "leave out `labels`.")
        work = partial(_predicted, predictor, body, service.folder or "")
        options = body.model_dump_json(exclude={"rows"})

        async def result(row: object, number: int) -> Result:
            if not isinstance(row, dict):
                return {"error": f"row {number} is {quote(row)}, and not an object of columns.   [row-type]"}
            # Which column a field reads depends on those that a row has, so only like rows share a batch.
            found = await service.batcher.submit((options, frozenset(row)), work, (row, number))
            if not isinstance(found, SennitError):
                return found
            if found.findings[0].code == "column-missing":
                found = _lacks_columns(predictor, row, number) or found
            return ({"id": row["id"]} if "id" in row else {}) | {"error": str(found).replace("\n", " ")}

        results = await asyncio.gather(*(result(row, number) for number, row in enumerate(body.rows, 1)))
        return json_response({"results": results})

    if (catalogue := service.catalogue) is not None:

        @router.post("/search", summary="The catalogue's nearest rows", openapi_extra=body_schema(Search))
        async def search(request: Request) -> Response:
            if is_form(request):
                form = await read_form(request, limits, ("text", "top"))
                body = await run_in_threadpool(checked, joined(request.query_params, form), Search, limits)
            else:
                body = await read_json(request, Search, limits, request.query_params)
            image = Media.of(body.image, service.folder or "") if body.image else None
            found = await service.batcher.alone(lambda: catalogue.search(text=body.text, image=image, top=body.top))
            return json_response({"results": found})

    return router


def _as_options(texts: Mapping[str, str]) -> dict[str, object]:
    return {key: text.split(",") if key == "labels" else text for key, text in texts.items()}


def _lacks_columns(predictor: Predictor, row: dict[str, Any], number: int) -> SennitError | None:
    """A client cannot change the model's settings, so it is told which columns to send."""
    names = [column.name for column in columns_of(predictor)]
    if not (missing := [name for name in names if name not in row]):
        return None
    fix = f"send the columns {listing(names, 20)}. The row has {listing(row, 20) or 'none'}."
    return SennitError("column-missing", f"the row has no {quote(missing[0])}.", fix, Place("rows", number))


def _predicted(predictor: Predictor, options: Options, folder: str, rows: list[NumberedRow]) -> list[Result]:
    source = _RequestRows([(row, Place("rows", number), folder) for row, number in rows])
    if sent := _sent_in_place_of_paths(predictor, rows[0][0], folder):
        source.settings = source.settings.changed(fields={name: {"column": name} for name in sent})
    # With all rows in one batch, they are loaded in this thread, and so under its confinement.
    if options.labels:
        return list(predictor.stream_zero_shot(source, options.labels, batch_size=len(rows)))
    return predictor.predict(source, batch_size=len(rows), top_k=options.top_k)


def _sent_in_place_of_paths(predictor: Predictor, row: dict[str, Any], folder: str) -> list[str]:
    """Names the fields that build a path from columns, such as an id, and whose files the row holds itself."""
    built = [field for field in predictor.fields.values() if getattr(field.settings, "path", None)]
    return [field.name for field in built if field.name in row and not (folder and field.name in field.columns())]


def body_schema(shape: type[BaseModel]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": shape.model_json_schema()}}}}


def _predict_schema(service: Service) -> dict[str, Any]:
    by_set = [columns_of(predictor) for predictor in service.predictors.values()]
    rows = [_row_schema(columns) for columns in by_set]
    forms = [_row_schema(columns, is_upload=True) for columns in by_set]
    extra = body_schema(Prediction)
    content = extra["requestBody"]["content"]
    listed = content["application/json"]["schema"]["properties"]["rows"]
    listed |= {"items": rows[0] if len(rows) == 1 else {"anyOf": rows}, "maxItems": service.limits.max_rows}
    content["multipart/form-data"] = {"schema": forms[0] if len(forms) == 1 else {"anyOf": forms}}
    results = {"type": "object", "properties": {"results": {"type": "array", "items": {"type": "object"}}}}
    return extra | {"responses": {"200": {"content": {"application/json": {"schema": results}}}}}


def _row_schema(columns: list[Column], is_upload: bool = False) -> dict[str, object]:
    return {
        "type": "object",
        "properties": {column.name: column.schema(is_upload) for column in columns},
        "required": [column.name for column in columns if column.is_required],
    }
