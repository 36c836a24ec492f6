"""Writes the text of a config from what was found."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast, get_args

import torch
import yaml

from sennit.config.interpolation import escaped
from sennit.config.loading import load_tree
from sennit.config.settings import is_url
from sennit.config.tree import typed
from sennit.data.sources.frames import is_frame, kept
from sennit.data.sources.streams import Stream
from sennit.errors import ConfigError, Place, SennitError, listing, printable, quote, redacted, warn
from sennit.files import display, write_text
from sennit.scaffold.columns import Columns
from sennit.scaffold.guess import Guess
from sennit.scaffold.media import path_for_split
from sennit.scaffold.presets import Preset, choose_encoders
from sennit.scaffold.sources import Split, open_splits

_STEPS_WANTED, _ROWS_OF_A_SMALL_TABLE = 600, 10_000
_TASKS = ("classify", "regress", "vqa", "contrastive", "mlm", "sft", "dpo")
_WITH_TARGETS = ("classify", "regress", "vqa")


def init(
    data: Any,
    *settings: str,
    output: str | os.PathLike[str] = "config.yaml",
    label: str | None = None,
    task: str | None = None,
    preset: str = "fast",
) -> Path:
    """Writes a config for a file, a folder or a DataFrame, and returns its path.

    `settings` say how to read it, as "source.encoding=gbk" does. A DataFrame is kept in frames/ beside the config.
    """
    stated = load_tree({}, settings)
    source = stated.pop("source", {})
    if stated or not isinstance(source, dict) or "path" in source:
        fix = "give one DATA, and then only settings such as source.encoding=gbk."
        raise ConfigError("config-override", f"{quote(settings)} does not say how to read the data.", fix)
    for name, value, known in (("task", task, _TASKS), ("preset", preset, get_args(Preset))):
        if value is not None and value not in known:
            raise ConfigError("config-value", f"{name} is {quote(value)}.", f"choose one of {listing(known)}.")
    if is_frame(data):
        source = kept(data, Path(output).parent / "frames", ".") | source
        data = source.pop("path")
    write_config(
        os.fspath(data), Path(output), None if label is None else str(label), task, source, cast(Preset, preset)
    )
    return Path(output)


def write_config(
    data: str,
    output: Path,
    label: str | None,
    task: str | None,
    source_settings: Mapping[str, Any] | None = None,
    preset: Preset = "fast",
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
    rows = None if isinstance(source, Stream) else len(source)
    has_ensemble = bool(rows) and guess.task in _WITH_TARGETS and "audio" not in guess.inputs
    has_ensemble &= preset == "best" or not _fine_tunes_bert(guess)
    if preset == "best" and not has_ensemble:
        message = "--preset best has no effect here: it is for classes and quantities, from pictures, texts and tables."
        warn("setting-unused", message, "leave it out.")
    encoders = choose_encoders(guess, preset if has_ensemble else "fast")
    lines = [
        "# Written by `sennit init`. Read the lines marked as a guess.",
        _line(0, "task", _task(guess, "val" in splits or bool(rows)), "" if task else "guess"),
        _line(0, "output", f"runs/{name}"),
        "data:",
        *_split_lines(splits, guess, output.absolute().parent, stated),
        "  fields:",
        *_field_lines(guess),
        *_model_lines(guess, encoders, rows, has_ensemble),
    ]
    if has_ensemble:
        ensemble = {"refit": True} if preset == "best" and "val" not in splits else True
        lines.append(_line(0, "ensemble", ensemble, "linear, kernel and tree models, blended with the network"))
    text = "\n".join(lines) + "\n"
    write_text(output, text, private=redacted(text) != text)
    return text


def _task(guess: Guess, has_val: bool) -> str | dict[str, Any]:
    return {"type": guess.task, "threshold": "f1"} if has_val and guess.has_rare_second_class() else guess.task


def _fine_tunes_bert(guess: Guess) -> bool:
    return guess.inputs == ["text"] and not guess.has_table and torch.cuda.is_available()


def _split_lines(splits: Mapping[str, Split], guess: Guess, folder: Path, stated: Mapping[str, Any]) -> Iterator[str]:
    for name in ("train", "val", "test"):
        if name not in splits:
            if name == "val" and not isinstance(splits["train"].source, Stream):
                yield _line(1, name, "10%", "held out from train")
                yield from [_line(1, "stratify", True)] * (guess.task in ("classify", "regress"))
                if "test" in splits and (columns := guess.groups_like(Columns(splits["test"].source))):
                    yield _line(1, "group_by", columns, "test asks about pictures of train, so val does too")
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


def _media_paths(name: str, split: Split, guess: Guess) -> dict[str, str | list[str]]:
    """Returns the `path` of each media field, for a split whose files have a folder of their own."""
    fields = [
        key for key, field in guess.fields.items() if field.settings.get("type", key) in ("image", "video", "audio")
    ]
    if not guess.media or not fields:
        return {}
    columns = Columns(split.source)
    media = guess.pictures if isinstance(guess.fields[fields[0]].settings.get("path"), list) else [guess.media]
    moved = [path_for_split(columns, name, found) if columns.rows else None for found in media]
    paths = [path or found.template for path, found in zip(moved, media, strict=True)]
    return dict.fromkeys(fields, paths if len(paths) > 1 else paths[0]) if any(moved) else {}


def _field_lines(guess: Guess) -> Iterator[str]:
    for name, field in guess.fields.items():
        settings = field.settings | (_for_the_chat_model(guess) if name in ("chat", "pair") else {})
        yield _line(2, f"# {name}" if field.is_left_out else name, settings, field.comment)
    by_reason: dict[str, list[str]] = {}
    for column in guess.columns_left_out():
        by_reason.setdefault(guess.why_left_out(column), []).append(column)
    if by_reason:
        parts = [listing(columns, 40) + (f" ({why})" if why else "") for why, columns in by_reason.items()]
        yield f"    # Columns left out: {printable('; '.join(parts))}"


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


def _model_lines(guess: Guess, encoders: Mapping[str, str | None], rows: int | None, has_ensemble: bool) -> list[str]:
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
    elif guess.task == "mlm" or (_fine_tunes_bert(guess) and not has_ensemble):
        name = f"google-bert/bert-base-{'uncased' if guess.is_english else 'multilingual-cased'}"
        model, rate = ["  type: hf", _line(1, "name", name, "guess")], 3e-5
        most_epochs = min(most_epochs, 3)
    else:
        model, rate = list(_encoder_model_lines(guess, encoders)), 1e-3
    if has_ensemble and rows and rows <= _ROWS_OF_A_SMALL_TABLE:  # The other members then count for most.
        model, batch_size = [*model, "  hidden: 256"], 64 if rows > 1000 else 32
    if not rows:
        length = {"steps": _STEPS_WANTED}
    elif guess.task == "sft" and rows > 2000:
        length = {"epochs": 1}
    else:
        epochs = round(2 * _STEPS_WANTED * batch_size / rows)
        length = {"epochs": min(most_epochs, max(2, epochs))}
    stopping = {"monitor": "loss", "patience": 3} if has_ensemble else {}
    trainer = _line(0, "trainer", length | {"batch_size": batch_size} | stopping)
    return ["model:", *model, f"optimizer: {{lr: {rate:g}}}", trainer]


def _encoder_model_lines(guess: Guess, encoders: Mapping[str, str | None]) -> Iterator[str]:
    if guess.task == "contrastive":
        yield "  type: dual_encoder"
    elif "audio" in guess.inputs and len(guess.inputs) > 1:
        yield "  type: mbt"
    else:
        yield "  type: concat"
    if encoders:
        yield "  encoders:  # A frozen one runs once for each input. Unfreezing is slower, and often better."
    for field, name in encoders.items():
        yield _line(2, field, {"name": name, "frozen": True} if name else {})
