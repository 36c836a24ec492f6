"""The base of every component's settings, and the kinds of value that they share."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from sennit import registry
from sennit.config.tree import Key, Written, typed
from sennit.errors import closest, listing, quote


def invalid(message: str, fix: str = "", code: str = "config-value") -> PydanticCustomError:
    """Returns the error for a validator to raise. The key and its place are added to `message` later."""
    return PydanticCustomError("sennit", "{message}", {"message": message, "fix": fix, "code": code})


def _at(key: Key, error: PydanticCustomError) -> InitErrorDetails:
    return InitErrorDetails(type=error, loc=key, input=None)


def invalid_at(key: Key, message: str, fix: str = "", code: str = "config-value") -> ValidationError:
    """Returns the same as `invalid`, for a key beneath the one being validated."""
    return ValidationError.from_exception_data("settings", [_at(key, invalid(message, fix, code))])


class Settings(BaseModel):
    """Holds validated settings that cannot be changed. An unknown key is an error that names the nearest known one."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    shorthand: ClassVar[str | None] = None
    """The key that a bare string stands for."""

    @model_validator(mode="wrap")
    @classmethod
    def _name_unknown_keys(cls, value: object, validate: Callable[[object], Self]) -> Self:
        if cls.shorthand and isinstance(value, str):
            value = {cls.shorthand: value}
        if not isinstance(value, Mapping) or cls.model_config.get("extra") == "allow":
            return validate(value)
        unknown = [key for key in value if key not in cls.model_fields]
        if not unknown:
            return validate(value)
        errors = []
        for key in unknown:
            near = closest(key, cls.model_fields)
            fix = (
                f'did you mean "{near}"?' if near else f"remove it. The keys here are {listing(cls.model_fields, 30)}."
            )
            errors.append(_at((str(key),), invalid("is not a setting.", fix, "config-unknown-key")))
        try:
            validate({key: item for key, item in value.items() if key not in unknown})
        except ValidationError as rest:
            for detail in rest.errors():
                error = PydanticCustomError(detail["type"], detail["msg"], detail.get("ctx"))
                errors.append(InitErrorDetails(type=error, loc=detail["loc"], input=detail["input"]))
        raise ValidationError.from_exception_data(cls.__name__, errors)

    def changed(self, **changes: object) -> Self:
        """Returns a validated copy with some keys set."""
        return self.model_validate({key: getattr(self, key) for key in self.model_fields_set} | changes)


class ComponentSettings(Settings):
    """Holds the settings of a class that a config picks by `type`."""

    type: str = ""


def component(kind: str, value: object, default_type: str | None = None) -> Any:
    """Validates `{type: x, ...}`, or a bare `x`, against the settings of the class registered as x."""
    if isinstance(value, ComponentSettings):
        return value
    node = {"type": value} if isinstance(value, str) else value
    if not isinstance(node, Mapping):
        raise invalid(f"is {quote(value)}, but must be a name or a mapping.", "write it as {type: ...}.")
    name, known = node.get("type") or default_type, registry.names(kind)
    if name not in known:
        near = closest(str(name), known)
        choices = f"set it to one of {listing(known, 30)}" if known else "register the class"
        fix = f'did you mean "{near}"?' if near else f"{choices}, or list the file that registers it under `plugins`."
        raise invalid_at(("type",), f"is {quote(name)}, which is no {kind} type." if name else "is missing.", fix)
    return registry.lookup(kind, name).Settings.model_validate({**node, "type": name})


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: Any) -> Any:
    """Makes a path absolute from where it was written. URLs and other values are returned as they are."""
    if not isinstance(path, str | os.PathLike) or is_url(os.fspath(path)):
        return path
    folder = path.origin.folder if isinstance(path, Written) else Path.cwd()
    return os.path.normpath(folder / Path(path).expanduser())


def _name_or_folder(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    is_path = re.match(r"[./~\\]", os.fspath(value)) or Path(absolute(value)).exists()
    return absolute(value) if is_path else os.fspath(value)


def _count_or_share(value: object) -> int | str:
    text = str(value).replace(" ", "")
    if re.fullmatch(r"\d+", text):
        return int(text)
    if re.fullmatch(r"\d*\.?\d+%", text) and float(text[:-1]) <= 100:
        return text
    raise invalid(f"is {quote(typed(value))}.", 'write a count such as 100, or a share such as "10%".')


def share_of(amount: int | str, total: int) -> int:
    """Returns a CountOrShare as a count, rounded down."""
    return amount if isinstance(amount, int) else int(float(amount[:-1]) * total / 100 + 1e-9)


def _count_or_auto(least: int) -> PlainValidator:
    def validate(value: object) -> int | str:
        if value == "auto":
            return "auto"
        if re.fullmatch(r"\d+", str(value)) and int(str(value)) >= least:
            return int(str(value))
        raise invalid(f"is {quote(typed(value))}.", f'write "auto" or a whole number from {least}.')

    return PlainValidator(validate)


def _one_or_more(value: object) -> str | list[str]:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        return [str(item) for item in value]
    raise invalid(f"is {quote(value)}.", "write a text or a list of texts, in quotes if it holds `{`.")


def as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


LocalPath = Annotated[str, BeforeValidator(absolute)]
NameOrFolder = Annotated[str, BeforeValidator(_name_or_folder)]
"""A hub name, or a path that exists where it was written."""
CountOrShare = Annotated[int | str, PlainValidator(_count_or_share)]
CountOrAuto = Annotated[int | Literal["auto"], _count_or_auto(0)]
SizeOrAuto = Annotated[int | Literal["auto"], _count_or_auto(1)]
OneOrMore = Annotated[str | list[str], PlainValidator(_one_or_more)]
Options = Annotated[dict[str, Any], BeforeValidator(typed)]
"""Keyword arguments for another library, typed by their looks."""
