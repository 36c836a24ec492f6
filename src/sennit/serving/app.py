"""Puts the routes, the page and the guard together."""

import base64
import hashlib
import re
from dataclasses import asdict
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sennit import __version__
from sennit.errors import SennitError, quote
from sennit.serving import openai_routes, predicting
from sennit.serving.columns import columns_of
from sennit.serving.guard import Guard
from sennit.serving.limits import Refusal
from sennit.serving.responses import error_response, json_response
from sennit.serving.service import Service


def build_app(service: Service, api_key: str | None, is_local: bool) -> FastAPI:
    app = FastAPI(title="sennit", version=__version__, redoc_url=None)
    page = files("sennit.serving").joinpath("page.html").read_text(encoding="utf-8")
    page_headers = {"Content-Security-Policy": _policy(page), "X-Content-Type-Options": "nosniff"}

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return Response(page, headers=page_headers, media_type="text/html")

    @app.get("/health", summary="Whether the server is up")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/model", summary="The model's columns, and the server's limits")
    async def model() -> Response:
        tasks = [
            {"name": name, "columns": list(map(asdict, columns_of(predictor))), "embeds": predictor.can_embed}
            for name, predictor in service.predictors.items()
        ]
        about = {"name": service.name, "tasks": tasks, "limits": asdict(service.limits)}
        return json_response(about | {"catalogue": None if service.catalogue is None else len(service.catalogue)})

    @app.exception_handler(SennitError)
    async def refuse(request: Request, error: SennitError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {quote(request.url.path)} is not served."
        fix = "start the server with --catalogue." if request.url.path == "/search" else "see /docs for the routes."
        return error_response(Refusal(error.status_code, "request-invalid", message, fix))

    @app.exception_handler(ClientDisconnect)
    async def forget(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    app.include_router(predicting.routes(service))
    app.include_router(openai_routes.routes(service))
    app.add_middleware(Guard, limits=service.limits, api_key=api_key, is_local=is_local)
    if api_key:  # So that /docs offers a field for the key.
        schema = app.openapi()
        schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
    return app


def _policy(page: str) -> str:
    """Lets the browser run the page's own script and style alone, and reach nothing but this server."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'", "base-uri 'none'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'")
    return "; ".join(rules)
