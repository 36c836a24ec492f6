"""From what was found to the text of a config."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from sennit.config.interpolation import escaped
from sennit.config.settings import as_list, is_url
from sennit.config.tree import typed
from sennit.data.columns import Template
from sennit.data.sources.streams import Stream
from sennit.errors import BadSample, ConfigError, Place, SennitError, listing, printable
from sennit.files import display, write_text
from sennit.scaffold.guessing import Columns, FoundMedia
from sennit.scaffold.sources import Split, open_splits

_STEPS_WANTED = 600
_SMALL = {
    "image": "facebook/dinov2-small",
    "video": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "other languages": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}


def write_config(
    data: str, output: Path, label: str | None, task: str | None, source_settings: Mapping[str, Any] | None = None
) -> str:
    if output.exists():
        raise SennitError(
            "output-occupied", "exists.", "remove it, or choose another file with -o.", Place(display(output))
        )
    splits = open_splits(data, source_settings or {})
    source = splits["train"].source
    columns = Columns(source.head(400) if isinstance(source, Stream) else source)
    if not columns.rows:
        raise SennitError("source-empty", "holds no row that can be read.", "check the file.", Place(source.name))
    guess = _Guess(columns, label, task)
    name = Path(data.partition("?")[0]).absolute().stem.replace("*", "") if output.stem == "config" else output.stem
    lines = [
        "# Written by `sennit init`. Read the lines marked as a guess.",
        _line(0, "task", guess.task, "" if task else "guess"),
        _line(0, "output", f"runs/{name}"),
        "data:",
        *_split_lines(splits, output.absolute().parent, source_settings or {}),
        "  fields:",
        *(_line(2, name, settings, why) for name, (settings, why) in guess.fields.items()),
    ]
    if unused := [column for column in columns.names if column not in guess.columns_read(columns)]:
        lines.append(f"    # Columns left out: {printable(listing(unused, 40))}")
    lines += _model_lines(guess, None if isinstance(source, Stream) else len(source))
    write_text(output, text := "\n".join(lines) + "\n")
    return text


def _split_lines(splits: Mapping[str, Split], folder: Path, stated: Mapping[str, Any]) -> Iterator[str]:
    for name in ("train", "val", "test"):
        if split := splits.get(name):
            path, guessed = _from(folder, split.path), [key for key in split.settings if key not in stated]
            node = {"path": path, **typed(split.settings)} if split.settings else path
            yield _line(1, name, node, f"guess: {', '.join(guessed)}" if guessed else "")
        elif name == "val" and not isinstance(splits["train"].source, Stream):
            yield _line(1, name, "10%", "held out from train")


def _from(folder: Path, path: str) -> str:
    with suppress(ValueError):  # Another drive.
        relative = path if is_url(path) else Path(os.path.relpath(path, folder)).as_posix()
        return relative if relative.count("../") < 3 else path
    return path


def _line(depth: int, key: str, value: Any, comment: str = "") -> str:
    text = yaml.safe_dump([escaped(value)], default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**6)
    text = text.strip()[1:-1]
    return f"{'  ' * depth}{key}: {text}" + (f"  # {' '.join(comment.split())}" if comment else "")


class _Guess:
    def __init__(self, columns: Columns, label: str | None, task: str | None) -> None:
        media = columns.media()
        self.has_images = bool(media)
        self.fields: dict[str, tuple[dict[str, Any], str]] = {}
        label = label and columns.require(label)
        taken = [label] if label else []
        taken += (
            Template(media.settings.get("path", "")).columns + as_list(media.settings.get("column")) if media else []
        )
        answers = columns.named("answers", "answer")
        text = columns.text(taken + as_list(answers))
        self.is_latin = columns.is_mostly_latin(as_list(text))
        if not task and not label:
            task = "vqa" if media and text and answers else "sft" if columns.is_chat() else None
        if task in (None, "classify"):
            is_captions = (
                media
                and not task
                and (text in ("text", "caption") or columns.named("caption"))
                and not columns.named("label", "labels")
            )
            label = label or (
                None
                if is_captions and len(columns.names) < 9 and media and media.kind == "image"
                else columns.label(taken + as_list(text))
            )
        self.task = task or ("classify" if label else "contrastive" if media else "mlm")
        needs: dict[str, list[Any]] = {
            "classify": [label, media or text],
            "vqa": [text, label or answers],
            "contrastive": [media, text],
            "mlm": [text],
        }
        if not all(needs.get(self.task, [columns.is_chat() or text])):
            message = f"the columns {listing(columns.names, 20)} do not show what `{self.task}` would learn from."
            raise ConfigError("init-unclear", message, "name the label with --label COLUMN, or choose another --task.")
        if self.task == "sft":
            plain = {} if columns.is_chat() else {"column": text}
            self.fields["chat"] = (plain | {"max_length": 1024}, "the layout of the rows is recognised")
        elif self.task == "mlm":
            self.fields["text"] = ({"type": "sentence_pairs", "column": text, "max_length": 128}, "guess")
        else:
            self._add_inputs(columns, media, text, label)
        if self.task in ("classify", "vqa"):
            target = label or answers
            self.fields["label" if self.task == "classify" else "answers"] = (
                {"column": target},
                "" if target in taken else "guess",
            )

    def columns_read(self, columns: Columns) -> set[str]:
        read = set(columns.chat_columns()) if self.task == "sft" and columns.is_chat() else set()
        for name, (settings, _) in self.fields.items():
            if not name.startswith("#"):
                read.update(as_list(settings.get("column")), Template(settings.get("path", "")).columns)
        return read

    def _add_inputs(self, columns: Columns, media: FoundMedia | None, text: Any, label: str | None) -> None:
        if media:
            more: Any = {"video": {"frames": 4, "size": 128}, "image": {"fit": "pad"}}.get(media.kind, {})
            why = "guess" if media.example else "guess: say where the files are, as in path: 'images/{id}.jpg'"
            self.fields[media.kind] = (media.settings | more, why)
            if media.kind == "video" and self.task != "contrastive" and _has_sound(media):
                self.fields["audio"] = (media.settings | {"mels": 64}, "the clips have sound")
        if media and label and isinstance(text, str) and columns.gives_away(text, label):
            self.fields["# text"] = ({"column": text}, "left out, since it always holds the label")
        elif text:
            self.fields["text"] = ({"column": text, "max_length": 256}, "guess")


def _has_sound(media: FoundMedia) -> bool:
    from sennit.data.fields.clips import clips

    if media.example:
        with suppress(BadSample), clips.opened(media.example) as clip:
            return bool(clip.streams.audio)
    return False


def _model_lines(guess: _Guess, rows: int | None) -> list[str]:
    has_gpu = torch.cuda.is_available()
    suits = f"guess: it suits a machine with{'' if has_gpu else 'out'} a GPU"
    inputs = [name for name in guess.fields if name in ("image", "video", "audio", "text")]
    size, most_epochs = {"sft": (8, 2), "mlm": (32, 1), "contrastive": (128, 30)}.get(guess.task, (32, 20))
    rate, lines = 1e-3, ["model:"]
    if guess.task == "sft":
        name = "Qwen/Qwen2.5-1.5B-Instruct" if has_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct"
        name = "HuggingFaceTB/SmolVLM-256M-Instruct" if guess.has_images else name
        rate, lines = 2e-4, [*lines, "  type: hf", _line(1, "name", name, suits), "  lora: {r: 16}"]
    elif guess.task == "mlm" or (inputs == ["text"] and has_gpu):
        name = f"google-bert/bert-base-{'uncased' if guess.is_latin else 'multilingual-cased'}"
        rate, most_epochs, lines = 3e-5, min(most_epochs, 3), [*lines, "  type: hf", _line(1, "name", name, "guess")]
    else:
        kind = (
            "dual_encoder"
            if guess.task == "contrastive"
            else "mbt"
            if "audio" in inputs and len(inputs) > 1
            else "concat"
        )
        lines += [
            f"  type: {kind}",
            "  encoders:  # A frozen one runs once for each input. Unfreezing is slower, and often better.",
        ]
        for name in inputs:
            source = _SMALL.get("other languages" if name == "text" and not guess.is_latin else name)
            lines.append(_line(2, name, {"name": source, "frozen": True} if source else {}))
    epochs = rows and max(min(2, most_epochs), min(most_epochs, round(2 * _STEPS_WANTED * size / rows)))
    length = (
        {"epochs": 1 if guess.task == "sft" and rows and rows > 2000 else epochs} if rows else {"steps": _STEPS_WANTED}
    )
    return [*lines, f"optimizer: {{lr: {rate:g}}}", _line(0, "trainer", length | {"batch_size": size})]
