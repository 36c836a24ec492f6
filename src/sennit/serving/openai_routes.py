"""The routes of OpenAI's API that a model can serve: `/v1/chat/completions`, `/v1/embeddings` and `/v1/models`."""

import asyncio
import base64
import threading
import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from starlette.responses import StreamingResponse

from sennit.api.completing import Completion, complete
from sennit.api.prediction import Predictor
from sennit.api.responding import Responder, can_chat
from sennit.errors import SennitError, listing, quote
from sennit.serving.limits import bad_request
from sennit.serving.predicting import body_schema
from sennit.serving.requests import read_json
from sennit.serving.responses import as_json, error_body, json_response
from sennit.serving.service import Service

Json = dict[str, Any]
StopText = Annotated[str, StringConstraints(min_length=1, max_length=1000)]

_IDLE = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "store": False,
}
"""Options that are not implemented, each with the value at which it asks for nothing."""
_WITHOUT_EFFECT = ("user", "metadata")


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str = ""
    messages: Annotated[list[Json], Field(min_length=1)]
    tools: list[Json] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    stream: bool | None = False
    stream_options: dict[str, bool] | None = None


class EmbeddingRequest(BaseModel):
    model: str = ""
    input: list[str] | str
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = None


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    chats = {name or service.name: Responder(model) for name, model in service.predictors.items() if can_chat(model)}
    embedders = {name or service.name: model for name, model in service.predictors.items() if model.can_embed}

    @router.get("/models")
    async def models() -> Response:
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "sennit"} for name in chats | embedders]
        return json_response({"object": "list", "data": listed})

    @router.post("/chat/completions", openapi_extra=body_schema(ChatRequest), include_in_schema=bool(chats))
    async def chat_completions(request: Request) -> Response:
        body = await read_json(request, ChatRequest, service.limits)
        name = _chosen(list(chats), body.model, "chat")
        return await _Answering(service, chats[name], name, body).response()

    @router.post("/embeddings", openapi_extra=body_schema(EmbeddingRequest), include_in_schema=bool(embedders))
    async def embeddings(request: Request) -> Response:
        body = await read_json(request, EmbeddingRequest, service.limits)
        name = _chosen(list(embedders), body.model, "embed")
        return json_response(await _embedded(service, embedders[name], body) | {"model": name})

    return router


def _chosen(names: list[str], asked: str, act: str) -> str:
    """With one model, any name will do, since clients often have one built in."""
    if not names:
        raise bad_request(f"this model cannot {act}.", "use /predict.")
    if len(names) > 1 and asked not in names:
        raise bad_request(f"the model {quote(asked)} is not here.", f"name one of {listing(names)}.")
    return asked if asked in names else names[0]


async def _embedded(service: Service, predictor: Predictor, body: EmbeddingRequest) -> Json:
    texts = [body.input] if isinstance(body.input, str) else body.input
    vectors = await asyncio.gather(*(service.batcher.submit(predictor, predictor.embed, text) for text in texts))
    data = []
    for index, vector in enumerate(vectors):
        if isinstance(vector, SennitError):
            raise vector
        if body.dimensions not in (None, len(vector)):
            raise bad_request(f"the embeddings have {len(vector)} dimensions.", "leave out `dimensions`.")
        packed = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        embedding = packed if body.encoding_format == "base64" else vector
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return {"object": "list", "data": data}


class _Answering:
    """Answers one chat request. The model stops writing when the client has gone."""

    def __init__(self, service: Service, responder: Responder, name: str, body: ChatRequest) -> None:
        for key, value in (body.model_extra or {}).items():
            if value is not None and key not in _WITHOUT_EFFECT and (key not in _IDLE or value != _IDLE[key]):
                raise bad_request(f"the option {quote(key)} is not implemented.", "leave it out.")
        self._service, self._responder, self._body = service, responder, body
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self._cancelled = threading.Event()
        self._pieces: asyncio.Queue[str | None] = asyncio.Queue()

    async def _complete(self) -> Completion:
        body, loop = self._body, asyncio.get_running_loop()
        asked = {"temperature": body.temperature, "top_p": body.top_p}
        asked["max_new_tokens"] = body.max_completion_tokens or body.max_tokens

        def on_text(piece: str) -> None:
            loop.call_soon_threadsafe(self._pieces.put_nowait, piece)

        def work() -> Completion:
            return complete(
                self._responder,
                {"messages": body.messages} | ({"tools": body.tools} if body.tools else {}),
                {key: value for key, value in asked.items() if value is not None},
                folder=self._service.folder or "",
                most_tokens=self._service.limits.max_tokens,
                stops=[body.stop] if isinstance(body.stop, str) else body.stop or [],
                seed=body.seed,
                on_text=on_text if body.stream else None,
                cancelled=self._cancelled,
            )

        try:
            return await self._service.batcher.alone(work)
        finally:
            self._pieces.put_nowait(None)

    async def response(self) -> Response:
        if not self._body.stream:
            done = await self._complete()
            message = {"role": "assistant", "content": done.text if done.text or not done.calls else None}
            choice = {"index": 0, "message": message | _tool_calls(done), "finish_reason": _reason(done)}
            return json_response(self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(done)})
        task = asyncio.create_task(self._complete())
        first = await self._pieces.get()
        if first is None:
            await task  # An error before the first word still gets its own status.
        return StreamingResponse(self._events(task, first), media_type="text/event-stream")

    async def _events(self, task: asyncio.Task[Completion], piece: str | None) -> AsyncIterator[str]:
        try:
            yield self._chunk({"role": "assistant", "content": ""})
            while piece is not None:
                yield self._chunk({"content": piece})
                piece = await self._pieces.get()
            done = await task
            yield self._chunk(_tool_calls(done), _reason(done))
            if (self._body.stream_options or {}).get("include_usage"):
                yield self._event({"choices": [], "usage": _usage(done)})
            yield "data: [DONE]\n\n"
        except SennitError as error:
            yield f"data: {as_json(error_body(error))}\n\n"
        finally:
            self._cancelled.set()

    def _chunk(self, delta: Json, reason: str | None = None) -> str:
        return self._event({"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

    def _event(self, content: Json) -> str:
        return f"data: {as_json(self._head | {'object': 'chat.completion.chunk'} | content)}\n\n"


def _tool_calls(done: Completion) -> Json:
    calls = []
    for index, call in enumerate(done.calls):
        function = {"name": call.name, "arguments": as_json(call.arguments)}
        calls.append({"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
    return {"tool_calls": calls} if calls else {}


def _reason(done: Completion) -> str:
    return "tool_calls" if done.calls else "stop" if done.stopped else "length"


def _usage(done: Completion) -> Json:
    tokens = {"prompt_tokens": done.prompt_tokens, "completion_tokens": done.new_tokens}
    return tokens | {"total_tokens": sum(tokens.values())}
