"""Turns a request away before its body is read, or as soon as that is too long."""

import asyncio
import hmac
import ipaddress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sennit.errors import quote
from sennit.serving.limits import Limits, Refusal
from sennit.serving.responses import error_response

OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")
"""They need no key, and answer when the queue is full."""
_SECONDS_FOR_A_BODY = 60


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, limits: Limits, api_key: str | None, is_local: bool) -> None:
        self._app, self._limits, self._api_key, self._is_local = app, limits, api_key, is_local
        self._under_way = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        try:
            self._admit(Headers(scope=scope))
        except Refusal as refusal:
            return await error_response(refusal)(scope, receive, send)
        self._under_way += 1
        try:
            await self._app(scope, self._limited(receive), send)
        finally:
            self._under_way -= 1

    def _admit(self, headers: Headers) -> None:
        if self._api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._api_key.encode()):
                fix = "send the header `Authorization: Bearer KEY`."
                raise Refusal(401, "key-wrong", "the API key is missing or wrong.", fix)
        elif self._is_local:
            # A web page can point its own name at 127.0.0.1, and would then be able to read the answers.
            host = headers.get("host", "localhost")
            if not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
                fix = "use localhost or 127.0.0.1. Behind a proxy, start the server with an API key."
                raise Refusal(403, "host-refused", f"the request is for the host {quote(host)}.", fix)
        if int(headers.get("content-length", 0)) > self._limits.max_body_bytes:
            raise self._too_large()
        if self._under_way >= self._limits.max_queue:
            message = f"{self._limits.max_queue:,} requests are already under way."
            raise Refusal(503, "limit-queue", message, "try again shortly, or raise the server's --max-queue.")

    def _too_large(self) -> Refusal:
        message = f"the request is larger than the limit of {self._limits.max_body_mb:g} MB."
        return Refusal(413, "limit-body", message, "send fewer or smaller files, or raise the server's --max-body-mb.")

    def _limited(self, receive: Receive) -> Receive:
        """A body may come in chunks of no stated length, or so slowly that it holds its place in the queue."""
        size, deadline = 0, asyncio.get_running_loop().time() + _SECONDS_FOR_A_BODY
        is_whole = False

        async def limited() -> Message:
            nonlocal size, is_whole
            try:
                async with asyncio.timeout_at(None if is_whole else deadline):
                    message = await receive()
            except TimeoutError:
                message_text = f"the request's body took more than {_SECONDS_FOR_A_BODY} seconds to arrive."
                raise Refusal(408, "limit-body", message_text, "send it again.") from None
            size, is_whole = size + len(message.get("body", b"")), not message.get("more_body")
            if size > self._limits.max_body_bytes:
                raise self._too_large()
            return message

        return limited
