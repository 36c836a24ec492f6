"""Finds a model's small files, on a hub or in a folder, without loading its weights."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sennit.errors import SennitError, first_line, quote


def read_json(name: str, file: str) -> dict[str, Any] | None:
    """Reads a file of a model, or gives None if it has none. A copy that is already here saves a trip to the hub."""
    if Path(name).is_dir():
        path: Any = Path(name) / file
        return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None
    import huggingface_hub as hub

    try:
        path = hub.try_to_load_from_cache(name, file) or hub.hf_hub_download(name, file)
    except Exception as error:
        if file == "config.json":
            raise model_missing(name, error) from error
        return None
    return json.loads(Path(path).read_text(encoding="utf-8")) if isinstance(path, str) else None


def model_missing(name: str, error: Exception) -> SennitError:
    cause = "there is no such folder" if Path(name).is_absolute() and not Path(name).exists() else first_line(error)
    fix = "give a hub name such as facebook/dinov2-small or a model's folder, and check your connection and access."
    return SennitError("model-missing", f"the model {quote(name, 300)} cannot be loaded: {cause}.", fix)


def timm_name(name: str) -> str | None:
    """Gives what timm calls a model, if it is one of timm's."""
    if "/" not in name and not Path(name).exists():
        import timm

        if timm.is_model(name):
            return name
    name = re.sub(r"^hf[-_]hub:", "", name)
    if "architecture" not in (read_json(name, "config.json") or {}):
        return None
    return f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"


@contextmanager
def quietly() -> Iterator[None]:
    """Within this, transformers does not report what it loads, which sennit says in one line."""
    from transformers.utils import logging

    level, showed_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if showed_progress:
            logging.enable_progress_bar()
