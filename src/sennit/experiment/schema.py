"""The top level of a config."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator

from sennit import registry
from sennit.config.interpolation import escaped
from sennit.config.loading import ConfigLike, load_tree
from sennit.config.plugins import load_plugins
from sennit.config.sets import SHARED_DATA_KEYS
from sennit.config.settings import (
    ComponentSettings,
    CountOrAuto,
    CountOrShare,
    LocalPath,
    OneOrMore,
    Settings,
    absolute,
    as_list,
    component,
    invalid,
    invalid_at,
    is_url,
)
from sennit.config.tree import Origin, Written, typed
from sennit.config.validation import validated
from sennit.data.sources.base import source_settings
from sennit.data.sources.frames import with_frames_kept
from sennit.data.sources.shares import FOLD
from sennit.ensemble.settings import EnsembleSettings
from sennit.errors import Place, quote
from sennit.experiment.ablation import field_node, without_dropped_fields, without_fields_dropped_from_sets
from sennit.experiment.imported import with_imported_settings
from sennit.experiment.mixing import MixSettings
from sennit.training.optimizer import OptimizerSettings, ScheduleSettings
from sennit.training.settings import TrainerSettings

SPLITS = ("train", "val", "test")
_PATH_KEYS = ("path", "images", "annotations", "names", "file", "ids")
_MIX = TypeAdapter(list[Annotated[Any, PlainValidator(source_settings)]])


def is_share(split: Any) -> bool:
    """Tells whether a split is cut from `train`, as "10%" and "fold 2/5" are."""
    return isinstance(split, str) and bool(re.fullmatch(r"\s*\d*\.?\d+\s*%", split) or FOLD.fullmatch(split))


def _split(value: Any) -> Any:
    if isinstance(value, str) and (fold := FOLD.fullmatch(value)):
        if not 1 <= int(fold[1]) <= int(fold[2]) or not 2 <= int(fold[2]) <= 1000:
            raise invalid(f"is {quote(value)}.", 'write one of 2 to 1,000 folds, counted from 1, as in "fold 2/5".')
        return f"fold {int(fold[1])}/{int(fold[2])}"
    if is_share(value):
        if not 0 < float(value.strip()[:-1]) < 100:
            raise invalid(f"is {quote(value)}.", "write a share between 0% and 100%.")
        return str(value).replace(" ", "")
    if isinstance(value, float) or re.fullmatch(r"0?\.\d+", str(value)):
        raise invalid(f"is {value}.", f'write a share as "{float(value):.0%}".')
    return (_MIX.validate_python(value) if isinstance(value, list) else source_settings(value)) if value else None


Split = Annotated[Any, PlainValidator(_split)]


FlagOrName = Annotated[bool | str, Field(union_mode="left_to_right")]


def _ensemble(value: Any) -> Any:
    flag = typed(value) if isinstance(value, str) else value
    return None if flag is False else {} if flag is True else value


def _fields(value: Any) -> Any:
    """A field's type defaults to its key, so each is validated with that at hand."""
    if not isinstance(value, Mapping):
        return value
    return {name: (name, node) for name, node in value.items()}


def _field(pair: tuple[str, Any]) -> Any:
    name, node = pair
    return component("field", field_node(name, node), name)


class DataSettings(Settings):
    root: LocalPath | None = None
    """Where the sources' relative paths start."""
    train: Split = None
    """A path, glob, folder or URL, or a mapping with a `path`. A list mixes sources."""
    val: Split = None
    """As `train`, or a share of it such as "10%", or one of its folds such as "fold 2/5"."""
    test: Split = None
    """As `val`. It is scored once, at the end, if it has labels."""
    group_by: OneOrMore | None = None
    """Columns whose rows stay on one side of a share. The image, clip or document unless stated."""
    stratify: FlagOrName = False
    """Give a share or a fold its part of each class. `true` goes by the first target, or name a column."""
    balance: FlagOrName = False
    """Draw training rows equally often from each class. It takes the same values as `stratify`."""
    fields: Annotated[dict[str, Annotated[Any, PlainValidator(_field)]], BeforeValidator(_fields)] = {}
    """By name. A field's type and column default to its name. `false` drops one, with its encoder."""
    split_by: Annotated[dict[str, Annotated[Any, PlainValidator(_field)]], BeforeValidator(_fields)] = {}
    """A field that decides a share and is not read. Dropping a field sets it, so that `val` keeps its rows."""
    workers: CountOrAuto = "auto"
    """Threads that load. `auto` is one for each core, up to 8."""
    layout: Literal["auto", "packed", "padded"] = "auto"
    """`auto` runs without padding wherever that is proved safe. `packed` is refused where it is not."""
    max_bad_rows: CountOrShare = "1%"
    """For each split. 0 stops at the first."""

    @model_validator(mode="before")
    @classmethod
    def _from_root(cls, node: Any) -> Any:
        if not isinstance(node, Mapping) or not isinstance(node.get("root"), str):
            return node
        root = absolute(node["root"])
        moved = {key: _map_paths(node[key], lambda path: _under(root, path)) for key in SPLITS if key in node}
        if isinstance(node.get("fields"), Mapping):
            moved["fields"] = {
                name: _map_files(field, lambda path: _under(root, path)) for name, field in node["fields"].items()
            }
        return {**node, **moved}


def _map_paths(node: Any, change: Any) -> Any:
    if isinstance(node, list):
        return [_map_paths(source, change) for source in node]
    if isinstance(node, Mapping):
        return {key: _map_paths(v, change) if key in (*_PATH_KEYS, "join", "source") else v for key, v in node.items()}
    return change(node) if isinstance(node, str) and not is_share(node) else node


def _map_files(field: Any, change: Any) -> Any:
    if not isinstance(field, Mapping):
        return field
    return {key: change(v) if key in ("file", "ids") and isinstance(v, str) else v for key, v in field.items()}


def _under(root: str, path: str) -> str:
    """Finds a path from the root, unless the file is only where it was stated, as one in an override may be."""
    if is_url(path) or os.path.isabs(path):  # noqa: PTH117
        return path
    if is_url(root):
        return f"{root.rstrip('/')}/{path}"
    stays = not (Path(root) / path).exists() and Path(absolute(path)).exists()
    return (
        path
        if stays
        else Written.at(path, Origin(path.origin.place if isinstance(path, Written) else Place(), Path(root)))
    )


class ExperimentSettings(Settings):
    plugins: Annotated[list[str], BeforeValidator(as_list)] = []
    """Modules or .py files that register components."""
    task: Annotated[Any, PlainValidator(lambda value: component("task", value))]
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides the order, the augmentation, new weights and dropout."""
    output: LocalPath
    """The run folder. Unless stated, it is in runs/ and named as the config is."""
    data: DataSettings
    model: Annotated[Any, PlainValidator(lambda value: component("model", value, "concat"))]
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    trainer: TrainerSettings = TrainerSettings()
    ensemble: Annotated[EnsembleSettings | None, BeforeValidator(_ensemble)] = None
    """`true`, or settings: after training, fit other models to the encoders' outputs, and blend them in."""
    accept: Annotated[list[str], BeforeValidator(as_list)] = []
    """Codes of findings that you have read, and that are fine here."""

    @property
    def parts(self) -> dict[str, "ExperimentSettings"]:
        """Gives the settings of each data set by its name. A config with one task is one part, with the empty name."""
        return {"": self}

    def as_tree(self, only_stated: bool = False) -> dict[str, Any]:
        """Returns plain values. Paths under `data.root` are relative to it, so that one override follows moved data."""
        tree = self.model_dump(mode="json", exclude_unset=only_stated)
        if root := self.data.root:

            def relative(path: str) -> str:
                return "." if path == root else path.removeprefix(root.rstrip("/") + ("/" if is_url(root) else os.sep))

            data = tree["data"]
            data |= {key: _map_paths(data[key], relative) for key in SPLITS if key in data}
            data["fields"] = {name: _map_files(field, relative) for name, field in data.get("fields", {}).items()}
        return tree

    def as_yaml(self, only_stated: bool = False) -> str:
        return yaml.safe_dump(
            escaped(self.as_tree(only_stated)), sort_keys=False, allow_unicode=True, default_flow_style=None, width=120
        )


class SetSettings(Settings):
    task: Annotated[Any, PlainValidator(lambda value: component("task", value))]
    data: DataSettings
    weight: Annotated[float, Field(gt=0)] = 1.0
    """On its loss."""
    ratio: Annotated[float, Field(gt=0)] = 1.0
    """Its share of the samples under `mix: ratio`, beside the other sets'."""


class SetsSettings(ExperimentSettings):
    """A config with `sets` in place of one task and its data."""

    task: Any = Field(None, exclude=True)
    data: DataSettings = DataSettings()
    sets: Annotated[dict[str, SetSettings], Field(min_length=1)]
    """By name, each with its own `task` and `data`. Inputs of one name share an encoder."""
    mix: MixSettings = MixSettings()

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        if self.task is not None:
            raise invalid_at(("task",), "cannot stand beside `sets`.", "move it into a set, as sets.NAME.task.")
        for key in sorted(self.data.model_fields_set - set(SHARED_DATA_KEYS)):
            raise invalid_at(("data", key), "cannot stand beside `sets`.", f"give it as sets.NAME.data.{key}.")
        for name, stated in self.sets.items():
            if not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
                raise invalid_at(("sets", name), "cannot be the name of a set.", "use letters, digits, _ and -.")
            if stated.data.layout != self.data.layout:
                raise invalid_at(("sets", name, "data", "layout"), "is the whole model's.", "give it as data.layout.")
        if self.ensemble:
            raise invalid_at(("ensemble",), "cannot be fitted for several sets.", "remove it, or train each alone.")
        for key in ("batch_tokens", "group_by_length"):
            if getattr(self.trainer, key):
                fix = "use trainer.batch_size, and trainer.micro_batch_size to bound the memory."
                raise invalid_at(("trainer", key), "cannot be used with `sets`, whose shares count samples.", fix)
        self._require_monitored_set()
        return self

    def _require_monitored_set(self) -> None:
        monitor, scored = self.trainer.monitor, [name for name, stated in self.sets.items() if stated.data.val]
        name, _, metric = (monitor or "").partition("/")
        if scored and monitor not in (None, "loss", "score") and not (name in scored and metric):
            fix = f"write `loss`, `score`, or SET/METRIC for a set with a val split, such as {scored[0]}/loss."
            raise invalid_at(("trainer", "monitor"), f"is {quote(monitor)}, which is not measured.", fix)

    @property
    def parts(self) -> dict[str, ExperimentSettings]:
        keys, parts = ExperimentSettings.model_fields.keys(), {}
        for name, stated in self.sets.items():
            values = {key: getattr(self, key) for key in keys} | {"task": stated.task, "data": stated.data}
            parts[name] = ExperimentSettings.model_construct(self.model_fields_set & keys | {"task", "data"}, **values)
        return parts

    def with_parts(self, parts: Mapping[str, ExperimentSettings]) -> Self:
        """Returns these settings with the task and data of each part."""
        sets = {
            str(name): self.sets[name].model_copy(update={"task": part.task, "data": part.data})
            for name, part in parts.items()
        }
        return self.model_copy(update={"sets": sets})

    def as_tree(self, only_stated: bool = False) -> dict[str, Any]:
        """What a set takes from the top level's `data` is not repeated, so that one override changes it for all."""
        tree = self.model_dump(mode="json", exclude_unset=only_stated)
        shared = tree["data"] = {key: value for key, value in tree.get("data", {}).items() if key in SHARED_DATA_KEYS}
        for name, part in self.parts.items():
            data = part.as_tree(only_stated)["data"]
            tree["sets"][name]["data"] = {key: data[key] for key in data if (key, data[key]) not in shared.items()}
        return tree


def read_config(config: ConfigLike, overrides: Sequence[str] = ()) -> tuple[ExperimentSettings, dict[str, Any]]:
    """Returns the settings, and the tree that knows where each was written."""
    path = Path("run" if isinstance(config, Mapping) else config)
    if isinstance(config, Mapping):
        config = _with_frames_kept(config, config)
    if isinstance(config, Mapping) and isinstance(sets := config.get("sets"), Mapping):
        config = {**config, "sets": {name: _with_frames_kept(node, config) for name, node in sets.items()}}
    tree = load_tree(config, overrides)
    return from_tree(tree, path.stem), tree


def _with_frames_kept(node: Any, config: Mapping[str, Any]) -> Any:
    """Gives files to the DataFrames in the `data` of a config, or of one of its sets."""
    if not (isinstance(node, Mapping) and isinstance(data := node.get("data"), Mapping)):
        return node
    shared = config["data"] if isinstance(config.get("data"), Mapping) else {}
    folder = Path(config.get("output") or "runs/run").parent / "frames"
    return {**node, "data": with_frames_kept(data, folder, data.get("root") or shared.get("root") or ".")}


def from_tree(tree: dict[str, Any], name: str = "run") -> ExperimentSettings:
    whole = {"output": str(Path("runs") / name), "model": {}, **tree, "plugins": load_plugins(tree.get("plugins"))}
    whole = with_imported_settings(whole)
    if whole.get("sets") is None:
        whole.pop("sets", None)
        return _with_task_defaults(validated(ExperimentSettings.model_validate, without_dropped_fields(whole)))
    settings = validated(SetsSettings.model_validate, without_fields_dropped_from_sets(whole))
    return settings.with_parts({name: _with_task_defaults(part) for name, part in settings.parts.items()})


def _with_task_defaults(settings: ExperimentSettings) -> ExperimentSettings:
    fields = settings.data.fields
    task = registry.lookup("task", settings.task.type)
    fields = dict(fields) or {name: component("field", node) for name, node in task.default_fields.items()}
    for name, field in fields.items():
        if field.type in task.field_types:
            stated = {key: getattr(field, key) for key in field.model_fields_set}
            fields[name] = component("field", stated | {"type": task.field_types[field.type]})
    data = settings.data.model_copy(update={"fields": fields})
    return settings.model_copy(update={"data": data, "task": _calibrated_with_an_ensemble(settings)})


def _calibrated_with_an_ensemble(settings: ExperimentSettings) -> ComponentSettings:
    """Calibration would undo the lean that class weights or balancing were asked for, so there it must be stated."""
    task, data = settings.task, settings.data
    is_open = getattr(task, "calibrate", False) is None and not (getattr(task, "class_weights", None) or data.balance)
    return task.changed(calibrate=True) if is_open and settings.ensemble and data.val else task
