"""Writes a chat field as transformers' tokenizer, template and processor, and gives conversations to try them on."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from sennit.data.fields.chat.chat_images import with_placeholders
from sennit.data.fields.chat.conversations import IMAGE, Message
from sennit.data.fields.exporting import EXAMPLE_ROWS, Examples, ProcessorCall, Processors
from sennit.data.fields.image.export import example_picture
from sennit.data.fields.text.export import SENTENCE, write_tokenizer
from sennit.data.sample import Sample

if TYPE_CHECKING:
    from sennit.data.fields.chat.field import ChatField


def write_processor(field: "ChatField", folder: Path) -> list[str]:
    """A prompt is not cut when the model answers it, so `max_length` is left as the tokenizer has it."""
    settings, limits = field.settings, []
    write_tokenizer(field, folder, padding_side="left")
    processor = Processors(folder).processor if settings.processor else None
    template = settings.template or (processor.chat_template if processor else field.tokenizer.full.get_chat_template())
    if settings.system:
        content = [{"type": "text", "text": settings.system}] if processor else settings.system
        message = json.dumps({"role": "system", "content": content}, ensure_ascii=False)
        opening = "{% if messages[0]['role'] != 'system' %}{% set messages = [" + message + "] + messages %}{% endif %}"
        template = opening + template
    if processor and settings.processor_options:
        for key, value in settings.processor_options.items():
            holders = [part for part in (processor, processor.image_processor) if hasattr(part, key)]
            for holder in holders:
                setattr(holder, key, value)
            if not holders:
                limits.append(f"the processor cannot store the option `{key}`, which each call must pass")
        processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return limits


def processor_call(field: "ChatField", sample: Sample) -> ProcessorCall:
    """Leaves out the last answer, and the field's system message, which the exported template must add."""
    messages = field.variant(system=None).messages(sample)
    if isinstance(messages, str):
        return lambda processors: processors.tokenizer(messages, return_tensors="pt")
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    if not field.settings.processor:
        return lambda processors: processors.tokenizer.apply_chat_template(asked, **options)
    conversation = _in_parts(asked, [Image.fromarray(picture) for picture in field.pictures(sample, {})])
    return lambda processors: processors.processor.apply_chat_template(conversation, **options)


def _in_parts(messages: list[Message], pictures: list[Image.Image]) -> list[dict[str, Any]]:
    """Writes each message's content as a list of texts and images."""
    conversation, unused = [], iter(pictures)
    for message in with_placeholders(messages, len(pictures)):
        parts: list[dict[str, object]] = []
        for piece in filter(None, re.split(rf"\n?({IMAGE})\n?", message["content"])):
            parts.append(
                {"type": "image", "image": next(unused)} if piece == IMAGE else {"type": "text", "text": piece}
            )
        conversation.append(message | {"content": parts})
    return conversation


def examples(field: "ChatField") -> Examples:
    """The first row has no image, since a vision-language model must take such rows too."""
    rows: list[dict[str, object]] = []
    for number in range(EXAMPLE_ROWS):
        question = {"role": "user", "content": SENTENCE[: 12 * (number + 1)].strip()}
        rows.append({field.name: [question]})
        if field.settings.processor and number:
            rows[-1]["images"] = [example_picture(number)]
    return Examples(rows, field.variant(column=field.name, prompt=None, response=None, images=None))
