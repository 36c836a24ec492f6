"""Settings that a model was given and does not act on: those that were changed, less those that it reads."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from sennit.config.settings import Settings
from sennit.errors import listing

_MEANT_FOR = {
    "width": "a built-in encoder of text, pictures, sound or arrays",
    "layers": "the built-in text encoder",
    "grid": "pictures in a model that fuses tokens",
    "grid_pooling": "pictures in a model that fuses tokens",
    "pooling": "a model that takes one vector from each field",
    "pretrained": "an encoder with a `name`. One without starts from scratch anyway",
    "frozen": "an encoder that has weights",
}


class Ignored(NamedTuple):
    key: tuple[str, ...]
    """Beneath `model`."""
    cause: str
    """Goes on from the key, as in "has no effect: ..."."""
    fix: str
    changes_model: bool = False
    """Whether going on would train another model than was asked for."""


def changed_keys(settings: Settings) -> list[str]:
    """Names the keys that differ from their defaults. It goes by value, since a run's config.yaml states every key."""
    return [key for key, field in type(settings).model_fields.items() if getattr(settings, key) != field.default]


def ignored_by_encoder(key: tuple[str, ...], settings: Settings, read: Collection[str]) -> Iterator[Ignored]:
    """Every encoder acts on `name` or refuses it, and one with a name acts on `pretrained`."""
    read_by_all = ("type", "name", "pretrained") if getattr(settings, "name", None) else ("type",)
    for name in changed_keys(settings):
        if name not in (*read, *read_by_all):
            cause = f"has no effect here: it is for {_MEANT_FOR.get(name, 'another kind of encoder')}"
            yield Ignored((*key, name), cause, "remove it.")


def ignored_by_lora(key: tuple[str, ...], settings: Any, adapted: Any) -> Iterator[Ignored]:
    """peft objects only if none of the targets is found."""
    layers = adapted.base_model.targeted_module_names
    stacks = adapted.base_model.targeted_parameter_names
    layers = [*layers, *stacks, *(stack.rpartition(".")[0] for stack in stacks)]
    layers += [stack.replace("gate_up_proj", half) for stack in stacks for half in ("gate_proj", "up_proj")]
    unmatched = []
    for target in settings.targets or ():
        if not any(f".{layer}".endswith(f".{target}") for layer in layers):
            unmatched.append(target)
    if unmatched:
        names = {name.rpartition(".")[2] for name, module in adapted.named_modules() if hasattr(module, "in_features")}
        fix = f"remove or correct it. The linear layers are {listing(sorted(names - {'base_layer', 'default'}))}."
        yield Ignored((*key, "targets"), f"lists {listing(unmatched)}, which names no layer", fix, changes_model=True)
    if settings.targets == []:
        cause, fix = "is empty, and every linear layer would be adapted", "list some layers, or remove it."
        yield Ignored((*key, "targets"), cause, fix, changes_model=True)
