"""The settings under which a field of format 1 reads its rows as it did when the run began."""

from typing import TypeVar

from sennit.config.settings import ComponentSettings
from sennit.data.fields.chat.rows import ChatSettings
from sennit.data.fields.tabular.array import ArrayField

Stated = TypeVar("Stated", bound=ComponentSettings)

_NEVER_READ = [
    *("videos", "video", "audios", "audio"),
    *("tools", "functions", "documents", "chat_template_kwargs", "system_prompt"),
]
_READ_ONLY_IN_ALPACA = ["system", "history", "reasoning", "thinking"]


def as_in_format_1(stated: Stated) -> Stated:
    if isinstance(stated, ChatSettings):
        unread = _NEVER_READ + (_READ_ONLY_IN_ALPACA if stated.prompt or stated.column else [])
        return stated.changed(literal=True, ignore=list(dict.fromkeys([*stated.ignore, *unread])))
    if isinstance(stated, ArrayField.Settings):
        return stated.changed(standardize=False)
    return stated.changed(literal=True) if "literal" in type(stated).model_fields else stated
