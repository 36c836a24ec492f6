"""Images in conversations. The model's own processor makes the pixels and the tokens that stand for them."""

import inspect
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from sennit.data.fields.base import Item, as_array, pad
from sennit.data.fields.chat.conversations import IMAGE, Message
from sennit.errors import BadSample, SennitError, first_line, plural, quote

_CONTEXT = 2
_PLACEHOLDERS = ("image_token", "video_token", "audio_token", "boi_token", "image_tag")


class Processor:
    def __init__(self, name: str, options: dict[str, Any], added: list[str]) -> None:
        from transformers import AutoProcessor

        self._arguments = name, options, added
        try:
            self.inner = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            message = f'the processor of "{name}" cannot be loaded: {first_line(error)}.'
            raise SennitError("model-missing", message, "give a hub name or a folder that has one.") from error
        if not hasattr(self.inner, "tokenizer"):  # For want of a processor, transformers gives a tokenizer.
            message = f'"{name}" has a tokenizer, and no processor for images.'
            raise SennitError("model-missing", message, "set the field's `processor` to a model that has one.")
        self._options, self._lock = options, threading.Lock()
        self.inner.tokenizer.add_tokens(added)
        self.image_token = str(getattr(self.inner, "image_token", IMAGE))
        self.image_id = self.inner.tokenizer.convert_tokens_to_ids(self.image_token)
        named = [getattr(holder, name, None) for holder in (self.inner, self.inner.tokenizer) for name in _PLACEHOLDERS]
        self._placeholders = sorted({self.image_token, *map(str, filter(None, named))})

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, self._arguments

    def option_names(self) -> set[str]:
        """Lists the keyword arguments that the processor acts on. It passes over any other."""
        from transformers.processing_utils import ProcessingKwargs

        beside = vars(inspect.getmodule(type(self.inner)))
        declared = [kind for name, kind in beside.items() if name.endswith("Kwargs")]
        declared += [ProcessingKwargs, getattr(self.inner.image_processor, "valid_kwargs", None)]
        names = set(inspect.signature(self.inner.__call__).parameters)
        for kind in declared:
            for name, group in getattr(kind, "__annotations__", {}).items():
                names.update([name, *getattr(group, "__annotations__", {})])
        return names

    def refuse_placeholders(self, texts: Iterable[str]) -> None:
        """The model would look for a picture wherever one of its placeholders stands."""
        for text in texts:
            for token in self._placeholders:
                if token in text:
                    message = f"the row's text holds {quote(token)}, which this model reads as the place of a picture."
                    fix = f"remove it from the text. In a message, {IMAGE} marks where one of the row's images goes."
                    raise BadSample("chat-images", message, fix)

    def render(self, messages: list[Message], opening: bool, template: str | None) -> str:
        parted = [message | {"content": _parts(message["content"])} for message in messages]
        return self.inner.apply_chat_template(parted, chat_template=template, add_generation_prompt=opening)

    def expand(
        self, text: str, images: list[np.ndarray], ids: np.ndarray, trained: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Item]:
        """Widens each placeholder to its image's tokens. Returns the ids, which are trained, and the other arrays."""
        pictures = [list(map(Image.fromarray, images))]
        try:
            with self._lock:  # Its tokenizer keeps state between calls.
                output = self.inner(
                    text=[text], images=pictures, add_special_tokens=False, return_tensors="pt", **self._options
                )
        except Exception as error:  # Each processor refuses in its own way, as on a picture that is too narrow.
            message = f"the model's processor refuses this row, with {type(error).__name__}: {first_line(error)}."
            fix = "correct the row's text or images, or the field's `processor_options`."
            raise BadSample("chat-images", message, fix) from error
        wide = as_array(output.pop("input_ids")[0])
        output.pop("attention_mask", None)
        marks, end = np.zeros(len(wide), bool), len(wide)
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in edges[::-1]:
            lead = min(_CONTEXT, start)
            wanted = ids[start - lead : stop]
            found = wide[:end].tobytes().rfind(wanted.astype(wide.dtype).tobytes())
            if found < 0 or found % wide.itemsize:
                message = "an answer holds an image, or the processor changes its tokens."
                raise BadSample("chat-images", message, "put images into the user's turns.")
            end = found // wide.itemsize + lead
            marks[end : end + stop - start] = True
        return wide, marks, {key: _array(value) for key, value in output.items() if isinstance(value, torch.Tensor)}


def _array(tensor: torch.Tensor) -> np.ndarray:
    """Llama 4's processor gives its pixels in bf16, which numpy lacks."""
    return as_array(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)


def _parts(content: str) -> list[dict[str, str]]:
    pieces = re.split(rf"\n?({IMAGE})\n?", content)
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces if piece]
    return parts or [{"type": "text", "text": ""}]


def plain_texts(messages: list[Message]) -> list[str]:
    """Gives all that a conversation says, but for the marks of its images."""
    return [str(message | {"content": message["content"].replace(IMAGE, " ")}) for message in messages]


def with_placeholders(messages: list[Message], images: int) -> list[Message]:
    placeholders = sum(message["content"].count(IMAGE) for message in messages)
    if placeholders == images:
        return messages
    first = next((message for message in messages if message["role"] == "user"), None)
    if placeholders or first is None:
        cause = f"the row has {plural(images, 'image')} and {plural(placeholders, f'{IMAGE} placeholder')}."
        raise BadSample("chat-images", cause, f"write {IMAGE} once for each image.")
    marked = first | {"content": IMAGE * images + first["content"]}
    return [marked if message is first else message for message in messages]


def collate(items: Sequence[Item], key: str) -> torch.Tensor:
    """Image arrays are listed along their first dimension, without the rows that have none."""
    arrays = [item[key] for item in items if key in item]
    if len({array.shape[1:] for array in arrays}) == 1:
        return torch.from_numpy(np.concatenate(arrays))
    return pad([part for array in arrays for part in array])
