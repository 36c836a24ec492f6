"""What several data sets must agree on to share a model, and the network that they then get."""

from collections.abc import Callable, Mapping
from dataclasses import fields as dataclass_fields
from dataclasses import replace

from sennit.batch import Input
from sennit.compat.model import heads_and_network
from sennit.data.fields.protocols import HasVocabulary
from sennit.errors import ConfigError, listing, quote
from sennit.models import Backbone, Network
from sennit.models.heads import HeadSpec, TokenLogits
from sennit.models.shared import SetModel, SharedNetwork, shared_heads
from sennit.tasks import Task
from sennit.tasks.reference import UsesReference
from sennit.tasks.sets import Tasks

_LEARNED = ("vocabularies", "scales")
"""The settings in which tabular fields keep what their numbers mean."""


def heads_and_builder(
    task: Task, inputs: Mapping[str, Input]
) -> tuple[Mapping[str, HeadSpec], Callable[[Backbone], Network]]:
    """Returns the heads of a task, or of the tasks of several sets, and what puts them on a backbone."""
    if not isinstance(task, Tasks):
        return heads_and_network(task, inputs)
    sets = {}
    for name, of_set in task.tasks.items():
        own = {key: field_input for key, field_input in inputs.items() if key in _input_names(of_set)}
        sets[name] = SetModel(tuple(own), *heads_and_network(of_set, own))
    return shared_heads(sets), lambda backbone: SharedNetwork(backbone, sets)


def _input_names(task: Task) -> list[str]:
    return [name for name, field in task.fields.items() if not field.is_target]


def require_shareable(tasks: Mapping[str, Task], model_type: str) -> None:
    """Refuses the tasks that cannot train in one model."""
    for name, task in tasks.items():
        if isinstance(task, UsesReference):
            message = (
                f'the set "{name}" has the task {task.settings.type}, whose reference the other sets would not keep to.'
            )
            raise ConfigError("sets-unfit", message, "train it in a later run, with model.init_from.")
        if not _input_names(task):
            message = f'the model reads no field of the set "{name}".'
            raise ConfigError("sets-unfit", message, "list one of its inputs under model.encoders.")
    if len({task.uses_dropout for task in tasks.values()}) > 1:
        without = listing(name for name, task in tasks.items() if not task.uses_dropout)
        message = f"the task of {without} trains without dropout, and the other sets' with it."
        raise ConfigError("sets-unfit", message, "train it in a run of its own.")
    if model_type == "hf":
        _require_one_kind_of_head(tasks)


def _require_one_kind_of_head(tasks: Mapping[str, Task]) -> None:
    """A transformers model has one class, which either scores rows or predicts tokens."""
    heads = {name: list(task.heads.values()) for name, task in tasks.items() if isinstance(task.heads, Mapping)}
    of_tokens = [name for name, specs in heads.items() if any(isinstance(spec, TokenLogits) for spec in specs)]
    for name in tasks if of_tokens else ():
        if name != of_tokens[0] and (heads.get(name) != heads[of_tokens[0]] or len(heads[name]) > 1):
            message = f'a transformers model has one head, which cannot serve both "{of_tokens[0]}" and "{name}".'
            fix = (
                "give all sets tasks that score rows, or all the same task over tokens, on a field of one name and "
                "without `next_sentence`."
            )
            raise ConfigError("sets-unfit", message, fix)


def shared_inputs(inputs_by_set: Mapping[str, Mapping[str, Input]], tasks: Tasks) -> dict[str, Input]:
    """Describes each input to the model once, and refuses sets that would feed one encoder in different ways."""
    inputs: dict[str, Input] = {}
    first_sets: dict[str, str] = {}
    for set_name, of_set in inputs_by_set.items():
        for name, field_input in of_set.items():
            first, known = first_sets.setdefault(name, set_name), inputs.setdefault(name, field_input)
            traits = _traits(known, tasks.tasks[first], name), _traits(field_input, tasks.tasks[set_name], name)
            _require_alike(name, (first, set_name), *traits)
            lengths = [length for length in (known.max_length, field_input.max_length) if length]
            inputs[name] = replace(known, max_length=max(lengths, default=None))
    _require_distinct_keys(inputs)
    return inputs


def _traits(field_input: Input, task: Task, name: str) -> dict[str, object]:
    traits = {key.name: getattr(field_input, key.name) for key in dataclass_fields(Input) if key.name != "max_length"}
    field = task.fields[name]
    traits |= {key: getattr(field.settings, key, None) for key in _LEARNED}
    return traits | {"tokenizer": field.vocabulary() if isinstance(field, HasVocabulary) else None}


def _require_alike(name: str, sets: tuple[str, str], first: Mapping[str, object], other: Mapping[str, object]) -> None:
    for key in (key for key in first if first[key] != other[key]):
        values = "" if key in (*_LEARNED, "tokenizer") else f": {quote(first[key])} and {quote(other[key])}"
        message = (
            f'the field "{name}" goes to one encoder, and the sets "{sets[0]}" and "{sets[1]}" differ in its '
            f"{key.replace('_', ' ')}{values}."
        )
        raise ConfigError("sets-unfit", message, "give it the same settings in both, or another name in one.")


def _require_distinct_keys(inputs: Mapping[str, Input]) -> None:
    owners: dict[str, str] = {}
    for name, field_input in inputs.items():
        if (owner := owners.setdefault(field_input.keys[0], name)) != name:
            message = f'the fields "{owner}" and "{name}" both give the batch key "{field_input.keys[0]}".'
            fix = f"give them one name to share an encoder, or give {name} a `prefix`, such as {name}_."
            raise ConfigError("field-collision", message, fix)
