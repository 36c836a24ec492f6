"""The conversation that every layout of chat rows is read into. It knows no template and no tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from sennit.errors import BadSample, Severity, plural

Json = dict[str, Any]
Message = dict[str, Any]
"""A turn as a chat template takes it."""
Role = Literal["system", "user", "assistant", "tool"]

IMAGE = "<image>"
THINK, END_THINK = "<think>", "</think>"
IN_COLUMN = ...
"""Stands for the image of a content part that names none."""


class Unused(NamedTuple):
    """Names something that a row holds and the model will not see, or not as it was meant."""

    message: str
    fix: str
    severity: Severity = "warning"
    code: str = "chat-unused"


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Json
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    content: str = ""
    """The text without its reasoning. IMAGE stands where an image goes."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    images: tuple[object, ...] = ()
    """A path or a picture for each IMAGE. Until `Conversation.with_images` it may also be None or IN_COLUMN."""
    trained: bool = True
    """False keeps an answer as context only."""
    inline: tuple[str, str] | None = None
    """What stood before and after the reasoning, if the row wrote it into the text."""
    keys: Mapping[str, object] = field(default_factory=dict)
    """The message's other keys, such as `name`, which the template is given as they are."""
    has_null_content: bool = field(default=False, compare=False)
    """Whether the message had no content, which a few templates write otherwise than an empty one."""

    @property
    def text(self) -> str:
        """The content as the row wrote it, with any inline reasoning."""
        return f"{self.inline[0]}{self.reasoning}{self.inline[1]}{self.content}" if self.inline else self.content

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.tool_calls or (self.inline and self.reasoning))


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[Json, ...] = ()
    """Each as {"type": "function", "function": {...}}."""
    arguments: Mapping[str, object] = field(default_factory=dict)
    """The row's own arguments of the template, such as `enable_thinking`."""
    folder: str = ""
    """Where the relative paths of images start."""
    unused: tuple[Unused, ...] = field(default=(), compare=False)
    """What the row held that was not read."""

    @property
    def answers(self) -> list[int]:
        """The positions of the turns that are trained."""
        return [index for index, turn in enumerate(self.turns) if turn.role == "assistant" and turn.trained]

    @property
    def images(self) -> list[object]:
        return [image for turn in self.turns for image in turn.images]

    @property
    def is_plain(self) -> bool:
        """Whether it has no tools, no reasoning and no arguments for the template."""
        if self.tools or self.arguments:
            return False
        return not any(turn.role == "tool" or turn.tool_calls or turn.reasoning or turn.inline for turn in self.turns)

    def before(self, index: int) -> Self:
        """Returns the conversation up to a turn, which is the prompt of that turn."""
        return replace(self, turns=self.turns[:index])

    def followed_by(self, *turns: Turn) -> Self:
        return replace(self, turns=self.turns + turns)

    def prompt_and_answer(self) -> tuple[Self, Turn | None]:
        """Takes off the last turn, if that is an answer."""
        if self.turns[-1].role == "assistant":
            return self.before(-1), self.turns[-1]
        return self, None

    def with_system(self, text: str | None) -> Self:
        """Puts a system message first, unless there is one."""
        if not text or self.turns[0].role == "system":
            return self
        return replace(self, turns=(Turn("system", text), *self.turns))

    def with_images(self, column: Sequence[object]) -> Self:
        """Puts a column's images where the turns mark them, or with no marks before the user's first words."""
        marks = self.images
        if column and not marks and (users := [turn for turn in self.turns if turn.role == "user"]):
            shown = replace(users[0], content=IMAGE * len(column) + users[0].content, images=tuple(column))
            return replace(self, turns=tuple(shown if turn is users[0] else turn for turn in self.turns))
        if len(column) == len(marks):
            return self._showing(iter(column)) if column else self
        vacant = sum(map(_is_vacant, marks))
        if len(column) != vacant:
            message = f"the row has {plural(len(column), 'image')} and {plural(vacant, f'{IMAGE} placeholder')}."
            raise BadSample("chat-images", message, f"write {IMAGE} once for each image.")
        waiting = iter(column)
        return self._showing(next(waiting) if _is_vacant(mark) else mark for mark in marks)

    def _showing(self, images: Iterator[object]) -> Self:
        turns = [replace(turn, images=tuple(next(images) for _ in turn.images)) for turn in self.turns]
        return replace(self, turns=tuple(turns))


def _is_vacant(mark: object) -> bool:
    return mark is None or mark is IN_COLUMN
