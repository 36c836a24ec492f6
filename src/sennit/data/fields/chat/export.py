"""Writes a chat field as transformers' tokenizer, template and processor, and gives conversations to try them on."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from sennit.data.fields.exporting import EXAMPLE_ROWS, Examples, ProcessorCall, Processors
from sennit.data.fields.image.decode import decode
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
    for name, value in settings.template_arguments.items():
        default = f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}"
        template = default + template if name in field.template.words else template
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
    """Leaves out the last answer. The exported template must add the field's system message and arguments."""
    conversation = field.variant(system=None).conversation(sample)
    if isinstance(conversation, str):
        return lambda processors: processors.tokenizer(conversation, return_tensors="pt")
    prompt, _ = conversation.prompt_and_answer()
    messages = field.template.dialect.messages(prompt)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    options = {**options, **prompt.arguments, "tools": list(prompt.tools) or None}
    if not field.settings.processor:
        return lambda processors: processors.tokenizer.apply_chat_template(messages, **options)
    parts = [part for message in messages for part in message["content"] or () if part["type"] == "image"]
    for part, image in zip(parts, prompt.images, strict=True):
        part["image"] = Image.fromarray(decode(image, prompt.folder))
    return lambda processors: processors.processor.apply_chat_template(messages, **options)


def examples(field: "ChatField") -> Examples:
    """The first row has no image, since a vision-language model must take such rows too."""
    rows: list[dict[str, object]] = []
    for number in range(EXAMPLE_ROWS):
        question = {"role": "user", "content": SENTENCE[: 12 * (number + 1)].strip()}
        rows.append({field.name: [question]})
        if field.settings.processor and number:
            rows[-1]["images"] = [example_picture(number)]
    return Examples(rows, field.variant(column=field.name, prompt=None, response=None, images=None))
