"""Names the settings of a chat field that have nothing to act on."""

from typing import TYPE_CHECKING

from sennit.data.columns import advice, has_column
from sennit.data.fields.chat import layouts, rows
from sennit.data.sample import Sample
from sennit.errors import ConfigError, Place, closest, quote, warn

if TYPE_CHECKING:
    from sennit.data.fields.chat.field import ChatField


def check_settings(field: "ChatField", example: Sample) -> None:
    settings = field.settings
    if settings.prompt_template:
        for setting in ("column", "prompt"):
            field.refuse_idle(setting, "beside `prompt_template`", "keep one of them.")
        if not settings.response:
            message = f'the field "{field.name}" has a `prompt_template`, and no `response`.'
            fix = "name the column of the answer: `text` for captions, or `answers` for VQA."
            raise ConfigError("config-required", message, fix)
    elif settings.prompt:
        field.refuse_idle("column", "beside `prompt`", "keep one of them.")
    elif rows.messages_column(example, settings, field.name) or layouts.has_messages(example.record):
        field.refuse_idle("response", "without `prompt`", "name the column of the question as `prompt`.")
    if settings.literal:
        field.refuse_idle("split_answers", "beside `literal`", "keep one of them.")
    if field.processor is None:
        field.refuse_idle("processor_options", "without a `processor`", "use a vision-language model, or remove it.")
    elif settings.processor_options:
        _warn_of_unknown(
            f'the processor of "{field.name}"', set(settings.processor_options), field.processor.option_names()
        )
    if settings.template_arguments:
        _warn_of_unknown(f'the template of "{field.name}"', set(settings.template_arguments), field.template.words)
    if settings.images:
        column, names = rows.image_column(example, settings), example.source.columns()
        if not has_column(column, names):  # No error, since rows and sources without images may be mixed in.
            message = f'has no column {quote(column)} in its first rows, so "{field.name}" reads them without images.'
            warn("column-missing", message, advice(column, names), Place(example.source.name))


def _warn_of_unknown(reader: str, options: set[str], known: set[str]) -> None:
    for option in sorted(options - known):
        fix = f'did you mean "{near}"?' if (near := closest(option, known)) else "remove it."
        warn("setting-unused", f"{reader} has no option {quote(option)}, so it has no effect.", fix)
