"""Opens the port, loads the model, and runs uvicorn until it is stopped."""

import os
import socket
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sennit.errors import ConfigError, Place, SennitError, first_line, log, require, warn
from sennit.files import display
from sennit.serving.limits import Limits

if TYPE_CHECKING:
    from sennit.serving.service import Service

API_KEY_VARIABLE = "SENNIT_API_KEY"
_SECONDS_TO_FINISH, _SECONDS_TO_KEEP_ALIVE = 300, 75


def serve(
    run: str | os.PathLike[str],
    *overrides: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    task: str | None = None,
    catalogue: Any = None,
    allow_folder: str | os.PathLike[str] | None = None,
    api_key: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    trust_code: bool = False,
    **limits: float,
) -> None:
    """Serves anything that `sennit.load` opens, until SIGTERM or Ctrl-C. Requests that are under way are finished.

    `limits` are `max_body_mb`, `max_rows`, `max_pixels`, `max_queue`, `max_tokens` and `batch_size`.
    """
    require("fastapi", "serve")
    require("python_multipart", "serve")
    uvicorn = require("uvicorn", "serve")
    from sennit.serving.app import build_app
    from sennit.serving.guard import is_loopback

    api_key = os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key
    if api_key is not None and not api_key.strip():
        raise ConfigError("config-value", "the API key is empty.", f"give one, or unset {API_KEY_VARIABLE}.")
    if allow_folder is not None and not (os.fspath(allow_folder) and Path(allow_folder).is_dir()):
        raise ConfigError(
            "config-value", "is no folder.", "correct --allow-folder.", Place(display(os.fspath(allow_folder)))
        )
    folder, stated_limits = allow_folder and str(Path(allow_folder).resolve()), Limits(**limits)  # type: ignore[arg-type]
    with _bound(host, port) as listening:
        options = {"task": task, "device": device, "precision": precision, "trust_code": trust_code}
        service = _service(os.fspath(run), overrides, options, catalogue, folder or None, stated_limits)
        address, port, *_ = listening.getsockname()
        if not (is_loopback(address) or api_key):
            warn("key-missing", f"anyone who can reach {host} can use the model.", f"set {API_KEY_VARIABLE}.")
        config = uvicorn.Config(
            build_app(service, api_key, is_loopback(address)),
            log_config=None,
            access_log=False,
            timeout_keep_alive=_SECONDS_TO_KEEP_ALIVE,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        listening.listen()
        log.info(
            "Serving %s at http://%s:%d. Ctrl-C stops it.", service.name, f"[{host}]" if ":" in host else host, port
        )
        with closing(service.batcher):
            uvicorn.Server(config).run([listening])


def _bound(host: str, port: int) -> socket.socket:
    """Takes the port before the model is loaded, so that a busy one is named at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        try:
            if os.name != "nt":  # There it would let two servers share the port.
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    except (OSError, OverflowError, UnicodeError) as error:
        message = f"cannot listen on {host}:{port}: {first_line(error)}."
        raise SennitError("port-unavailable", message, "choose another --port or --host.") from error
    return bound


def _service(
    run: str, overrides: Sequence[str], options: dict[str, Any], catalogue: Any, folder: str | None, limits: Limits
) -> "Service":
    from sennit.api.catalogue import Catalogue
    from sennit.api.prediction import load
    from sennit.data.io.confinement import Confinement
    from sennit.serving.batcher import Batcher
    from sennit.serving.service import Service

    whole = load(run, *overrides, **options)
    names = whole.tasks if len(whole.tasks) > 1 and not options["task"] else [None]
    predictors = {name: whole.for_task(name) for name in names}
    if catalogue is not None:
        searchers = [predictor for predictor in predictors.values() if predictor.can_embed]
        catalogue = Catalogue(searchers[0] if len(searchers) == 1 else whole.for_task(None), catalogue)
    name = Path(run).resolve().name if Path(run).exists() else run
    batcher = Batcher(limits.batch_size, Confinement(folder, limits.max_pixels, limits.max_tokens))
    return Service(name, predictors, whole, batcher, limits, folder, catalogue)
