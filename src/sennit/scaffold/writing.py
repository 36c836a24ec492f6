"""Writes the text of a config from what was found."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from sennit.config.interpolation import escaped
from sennit.config.settings import is_url
from sennit.config.tree import typed
from sennit.data.sources.streams import Stream
from sennit.errors import Place, SennitError, listing, printable, redacted
from sennit.files import display, write_text
from sennit.scaffold.columns import Columns
from sennit.scaffold.guess import Guess
from sennit.scaffold.media import path_for_split
from sennit.scaffold.sources import Split, open_splits

_STEPS_WANTED = 600
_SMALL_ENCODERS = {
    "image": "facebook/dinov2-small",
    "video": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "other languages": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}


def write_config(
    data: str, output: Path, label: str | None, task: str | None, source_settings: Mapping[str, Any] | None = None
) -> str:
    """Writes a config for `data` to a new file, and returns its text."""
    if output.exists():
        fix = "remove it, or choose another file with -o."
        raise SennitError("output-occupied", "exists.", fix, Place(display(output)))
    stated = source_settings or {}
    splits = open_splits(data, stated)
    source = splits["train"].source
    columns = Columns(source)
    if not columns.rows:
        raise SennitError("source-empty", "holds no row that can be read.", "check the file.", Place(source.name))
    guess = Guess(
        columns, label, task, taken=[] if "where" in stated else list(splits["train"].settings.get("where", ()))
    )
    name = Path(data.partition("?")[0]).absolute().stem.replace("*", "") if output.stem == "config" else output.stem
    lines = [
        "# Written by `sennit init`. Read the lines marked as a guess.",
        _line(0, "task", guess.task, "" if task else "guess"),
        _line(0, "output", f"runs/{name}"),
        "data:",
        *_split_lines(splits, guess, output.absolute().parent, stated),
        "  fields:",
        *_field_lines(guess),
        *_model_lines(guess, None if isinstance(source, Stream) else len(source)),
    ]
    text = "\n".join(lines) + "\n"
    write_text(output, text, private=redacted(text) != text)
    return text


def _split_lines(splits: Mapping[str, Split], guess: Guess, folder: Path, stated: Mapping[str, Any]) -> Iterator[str]:
    for name in ("train", "val", "test"):
        if name not in splits:
            if name == "val" and not isinstance(splits["train"].source, Stream):
                yield _line(1, name, "10%", "held out from train")
            continue
        split = splits[name]
        settings = typed(split.settings)
        media_paths = {} if name == "train" or "fields" in stated else _media_paths(name, split, guess)
        if media_paths:
            settings["fields"] = {field: {"path": path} for field, path in media_paths.items()}
            overrides = [f"source.fields.{field}.path={path}" for field, path in media_paths.items()]
            yield f"  # To predict on {name}, add {printable(' '.join(shlex.join(overrides).splitlines()))}"
        path, guessed = _from(folder, split.path), [key for key in settings if key not in stated]
        node = {"path": path, **settings} if settings else path
        yield _line(1, name, node, f"guess: {', '.join(guessed)}" if guessed else "")


def _media_paths(name: str, split: Split, guess: Guess) -> dict[str, str]:
    """Returns the `path` of each media field, for a split whose files have a folder of their own."""
    fields = [field for field in guess.inputs if field != "text"]
    if not guess.media or not fields:
        return {}
    columns = Columns(split.source)
    path = path_for_split(columns, name, guess.media) if columns.rows else None
    return dict.fromkeys(fields, path) if path else {}


def _field_lines(guess: Guess) -> Iterator[str]:
    for name, field in guess.fields.items():
        settings = field.settings | (_for_the_chat_model(guess) if name in ("chat", "pair") else {})
        yield _line(2, f"# {name}" if field.is_left_out else name, settings, field.comment)
    if unused := guess.columns_left_out():
        yield f"    # Columns left out: {printable(listing(unused, 40))}"


def _for_the_chat_model(guess: Guess) -> dict[str, Any]:
    """SmolVLM would split an image into more tokens than `max_length`, and SmolLM2's template has no tools."""
    if guess.media:
        return {"processor_options": {"do_image_splitting": False}}
    return {"template": "chatml-tools"} if guess.has_tool_calls and not torch.cuda.is_available() else {}


def _from(folder: Path, path: str) -> str:
    with suppress(ValueError):  # Another drive.
        relative = path if is_url(path) else Path(os.path.relpath(path, folder)).as_posix()
        return relative if relative.count("../") < 3 else path
    return path


def _line(depth: int, key: str, value: Any, comment: str = "") -> str:
    text = yaml.safe_dump([escaped(value)], default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**6)
    text = text.strip()[1:-1]
    return f"{'  ' * depth}{key}: {text}" + (f"  # {' '.join(comment.split())}" if comment else "")


def _model_lines(guess: Guess, rows: int | None) -> list[str]:
    """Returns the model, optimizer and trainer. `rows` is None for a stream."""
    has_gpu = torch.cuda.is_available()
    sizes = {"sft": (8, 2), "dpo": (8, 1), "mlm": (32, 1), "contrastive": (128, 30)}
    batch_size, most_epochs = sizes.get(guess.task, (32, 20))
    if guess.task in ("sft", "dpo"):
        name = "Qwen/Qwen2.5-1.5B-Instruct" if has_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct"
        name = "HuggingFaceTB/SmolVLM-256M-Instruct" if guess.media else name
        comment = f"guess: it suits a machine {'with' if has_gpu else 'without'} a GPU"
        model, rate = ["  type: hf", _line(1, "name", name, comment), "  lora: {r: 16}"], 2e-4
        rate = 2e-5 if guess.task == "dpo" else rate
    elif guess.task == "mlm" or (guess.inputs == ["text"] and has_gpu):
        name = f"google-bert/bert-base-{'uncased' if guess.is_latin else 'multilingual-cased'}"
        model, rate = ["  type: hf", _line(1, "name", name, "guess")], 3e-5
        most_epochs = min(most_epochs, 3)
    else:
        model, rate = list(_encoder_model_lines(guess)), 1e-3
    if not rows:
        length = {"steps": _STEPS_WANTED}
    elif guess.task == "sft" and rows > 2000:
        length = {"epochs": 1}
    else:
        epochs = round(2 * _STEPS_WANTED * batch_size / rows)
        length = {"epochs": min(most_epochs, max(2, epochs))}
    return ["model:", *model, f"optimizer: {{lr: {rate:g}}}", _line(0, "trainer", length | {"batch_size": batch_size})]


def _encoder_model_lines(guess: Guess) -> Iterator[str]:
    if guess.task == "contrastive":
        yield "  type: dual_encoder"
    elif "audio" in guess.inputs and len(guess.inputs) > 1:
        yield "  type: mbt"
    else:
        yield "  type: concat"
    yield "  encoders:  # A frozen one runs once for each input. Unfreezing is slower, and often better."
    for field in guess.inputs:
        name = _SMALL_ENCODERS.get("other languages" if field == "text" and not guess.is_latin else field)
        yield _line(2, field, {"name": name, "frozen": True} if name else {})
