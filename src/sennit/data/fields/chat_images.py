"""Images in conversations. The model's own processor makes the pixels and the tokens that stand for them."""

import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from sennit.data.fields.base import Item, as_array, pad
from sennit.data.fields.conversations import IMAGE, Message
from sennit.errors import BadSample, SennitError, first_line, plural

_CONTEXT = 2


class Processor:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        from transformers import AutoProcessor

        self._arguments = name, options
        try:
            self.inner = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            message = f'the processor of "{name}" cannot be loaded: {first_line(error)}.'
            raise SennitError("model-missing", message, "give a hub name or a folder that has one.") from error
        self._options, self._lock = options, threading.Lock()
        token = getattr(self.inner, "image_token", IMAGE)
        self.image_id = self.inner.tokenizer.convert_tokens_to_ids(getattr(token, "content", token))

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, self._arguments

    def render(self, messages: list[Message], opening: bool, template: str | None) -> str:
        parted = [message | {"content": _parts(message["content"])} for message in messages]
        return self.inner.apply_chat_template(parted, chat_template=template, add_generation_prompt=opening)

    def expand(
        self, text: str, images: list[np.ndarray], ids: np.ndarray, trained: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Item]:
        """Ids with each placeholder widened to its image's tokens, which of them are trained, and the other arrays."""
        pictures = [list(map(Image.fromarray, images))]
        with self._lock:  # Its tokenizer keeps state between calls.
            output = self.inner(
                text=[text], images=pictures, add_special_tokens=False, return_tensors="pt", **self._options
            )
        wide = as_array(output.pop("input_ids")[0])
        output.pop("attention_mask", None)
        marks, end = np.zeros(len(wide), bool), len(wide)
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in edges[::-1]:
            lead = min(_CONTEXT, start)
            wanted = ids[start - lead : stop]
            hits = np.flatnonzero((np.lib.stride_tricks.sliding_window_view(wide[:end], len(wanted)) == wanted).all(1))
            if not len(hits):
                message = "an answer holds an image, or the processor changes its tokens."
                raise BadSample("chat-images", message, "put images into the user's turns.")
            end = int(hits[-1]) + lead
            marks[end : end + stop - start] = True
        return wide, marks, {key: as_array(value) for key, value in output.items() if isinstance(value, torch.Tensor)}


def _parts(content: str) -> list[dict[str, str]]:
    pieces = re.split(rf"\n?({IMAGE})\n?", content)
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces if piece]
    return parts or [{"type": "text", "text": ""}]


def with_placeholders(messages: list[Message], images: int) -> list[Message]:
    placeholders = sum(message["content"].count(IMAGE) for message in messages)
    if placeholders == images:
        return messages
    first = next((message for message in messages if message["role"] == "user"), None)
    if placeholders or first is None:
        message = f"the row has {plural(images, 'image')} and {plural(placeholders, f'{IMAGE} placeholder')}."
        raise BadSample("chat-images", message, f"write {IMAGE} once for each image.")
    return [each | {"content": IMAGE * images + each["content"]} if each is first else each for each in messages]


def collate(items: Sequence[Item], key: str) -> torch.Tensor:
    """Image arrays are listed along their first dimension, without the rows that have none."""
    arrays = [item[key] for item in items if key in item]
    if len({array.shape[1:] for array in arrays}) == 1:
        return torch.from_numpy(np.concatenate(arrays))
    return pad([part for array in arrays for part in array])
