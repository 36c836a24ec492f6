"""The model folder: weights, labels and preprocessing. It moves alone, and holds no pickle.

model.json            the format version, and the settings of task, model and fields, or of each set's
model.safetensors     the trained weights; replaced whenever a better model is found
frozen.safetensors    the other weights, if there are any
fitted.safetensors    the ensemble, calibration, thresholds and intervals, if there are any
parts.json            the configs of the pretrained parts
fields/, plugins/     tokenizers and processors; copies of the user's code, which runs only if trusted

An ONNX export has graphs in place of the weights, and is opened here too. onnx_model.py describes it.
"""

import copy
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch

from sennit import __version__, registry
from sennit.batch import Input
from sennit.compat.settings import as_in_format_1
from sennit.config.loading import load_tree
from sennit.config.plugins import is_imported, load_plugins
from sennit.config.sets import set_trees
from sennit.config.settings import ComponentSettings, component
from sennit.config.siblings import siblings
from sennit.config.validation import validated
from sennit.data.fields import queries
from sennit.data.fields.base import Field
from sennit.errors import ConfigError, Place, SennitError, closest, listing, quote, redacted_tree, silenced, warn
from sennit.experiment.fitted import restore_fitted
from sennit.experiment.onnx_model import OnnxBackbone, is_onnx_folder
from sennit.experiment.sharing import heads_and_builder
from sennit.experiment.weight_files import (
    ABOUT,
    FORMAT,
    FROZEN,
    SETS_FORMAT,
    WEIGHTS,
    read_frozen,
    read_weights,
    write_weights,
)
from sennit.files import atomically, display, is_run_folder, read_versioned, write_json
from sennit.models import Blueprint, Network
from sennit.models.heads import Logits
from sennit.models.pretrained.loading import Pretrained
from sennit.models.shared import SharedNetwork
from sennit.tasks import Task
from sennit.tasks.sets import Tasks
from sennit.training.devices import Compute
from sennit.training.engine import Engine

_INSIDE = "$inside"


def build_field(name: str, settings: ComponentSettings) -> Field:
    field = registry.lookup("field", settings.type)(
        **{key: getattr(settings, key) for key in settings.model_fields_set}
    )
    field.name = name
    return field


def save_model(
    folder: Path, engine: Engine, task: Task, plugins: list[str], step: int, is_fitted_later: bool = False
) -> None:
    """Writes the model folder. All ranks must call it. A kill at any moment leaves the earlier model or this one."""
    is_new = engine.ranks.on_first(lambda: not (folder / ABOUT).exists())
    trained, fixed = engine.whole_weights(trained=True), engine.whole_weights(trained=False) if is_new else {}

    def write() -> None:
        if not is_new:
            with atomically(folder / WEIGHTS) as scratch:
                write_weights(trained, scratch, step)
            return
        with atomically(folder, folder=True) as scratch:
            write_weights(trained, scratch / WEIGHTS, step)
            if fixed:
                write_weights(fixed, scratch / FROZEN)
            engine.model.blueprint.pretrained.save(scratch)
            write_json(scratch / ABOUT, _describe(scratch, engine, task, plugins) | {"has_fitted": is_fitted_later})

    engine.ranks.on_first(write)


def _describe(folder: Path, engine: Engine, task: Task, plugins: list[str]) -> dict[str, Any]:
    def inside(value: Any) -> Any:
        return {_INSIDE: value.relative_to(folder).as_posix()} if isinstance(value, Path) else value

    def copied(code: str) -> Any:
        """Records a module by its name, and a file as a copy."""
        if not code.endswith(".py"):
            return code
        main = folder / "plugins" / str(len(list(folder.glob("plugins/*")))) / Path(code).name
        for file in (Path(code), *siblings(Path(code))):
            target = main.parent / file.relative_to(Path(code).parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return inside(main)

    def task_and_fields(task: Task, place: Path) -> dict[str, Any]:
        fields = {}
        for at, (name, field) in enumerate(task.fields.items()):
            fields[name] = {key: inside(value) for key, value in queries.save(field, place / str(at)).items()}
            if path := fields[name].get("path"):  # The model folder is meant to be handed on.
                fields[name]["path"] = redacted_tree(path)
            if transform := fields[name].get("transform"):
                home, _, function = transform.rpartition(":")
                fields[name]["transform"] = [copied(home), function]
        return {"task": task.settings.model_dump(mode="json"), "fields": fields}

    model, sets = engine.model, {}
    for at, (name, of_set) in enumerate(task.tasks.items() if isinstance(task, Tasks) else ()):
        sets[name] = task_and_fields(of_set, folder / "fields" / f"set-{at}")
    of_tasks = {"sets": sets} if sets else task_and_fields(task, folder / "fields")
    return {
        "format": SETS_FORMAT if sets else FORMAT,
        "sennit": __version__,
        "plugins": list(map(copied, plugins)),
        **of_tasks,
        "model": model.settings.model_dump(mode="json") | {"init_from": None},
        "inputs": {name: asdict(field_input) for name, field_input in model.inputs.items()},
        "head_labels": {name: spec.labels for name, spec in model.blueprint.heads.items() if isinstance(spec, Logits)},
        "precision": engine.compute.precision,
        "trains_new_weights": model.blueprint.pretrained.trains_new,
    }


def model_folder(path: str | Path) -> Path:
    """Finds the model folder, given itself or its run folder."""
    for folder in (Path(path), Path(path) / "model"):
        if (folder / ABOUT).is_file():
            return folder.absolute()
    is_run = is_run_folder(path)
    fix = "train it until its first evaluation." if is_run else "give a run folder, or the model/ folder of one."
    if (Path(path) / "config.json").is_file():
        fix = f"it is a folder for transformers, as `export` writes. Use it as model.name, or here {fix}"
    raise SennitError("run-missing", "holds no trained model.", fix, Place(display(path)))


def require_trust(code: list[str], trusted: bool, place: Path) -> None:
    if not trusted and (unknown := [Path(file).name for file in code if not is_imported(file)]):
        message = f"needs the code in {listing(unknown)}, which can do anything that you can."
        fix = "if you trust it, pass --trust-code, or trust_code=True from Python."
        raise SennitError("code-untrusted", message, fix, Place(display(place)))


class SavedModel:
    restores_fitted = True
    """Whether `model` adds what was fitted after training, to the network and to the task."""

    def __init__(self, path: str | Path, trust_code: bool = False) -> None:
        self.folder = model_folder(path)
        self.about = self._with_paths(read_versioned(self.folder / ABOUT, SETS_FORMAT))
        self.sets: list[str] = list(self.about.get("sets", ()))
        """The names of its data sets, if it has several. `of_set` then gives the fields and the task of each."""
        self.set_name = ""
        self._shared: dict[tuple[bool, torch.dtype], SharedNetwork] = {}
        parts = self.about["sets"].values() if self.sets else [self.about]
        stored_fields = [field for part in parts for field in part["fields"].values()]
        transforms = [field["transform"] for field in stored_fields if field.get("transform")]
        # Any function of a module that is already imported could be named, so a transform always needs trust.
        require_trust(self.about["plugins"] + list(map(":".join, transforms)), trust_code, self.folder)
        load_plugins(self.about["plugins"])
        self.model_settings = validated(lambda node: component("model", node), self.about["model"], ("model",))

    @property
    def task_settings(self) -> Task.Settings:
        return validated(lambda node: component("task", node), self.about["task"], ("task",))

    def require_set(self, name: str) -> None:
        if name not in self.sets:
            near = closest(name, self.sets)
            fix = f'did you mean "{near}"?' if near else f"choose one of {listing(self.sets)}."
            message = f"the model was trained with no set {quote(name)}."
            raise ConfigError("config-value", message, fix if self.sets else "leave it out: it has one task.")

    def of_set(self, name: str) -> Self:
        """Returns the model as one of its sets sees it. All that are made from this one share their weights."""
        self.require_set(name)
        part = copy.copy(self)
        part.set_name, part.about = name, self.about | self.about["sets"][name]
        return part

    def _with_paths(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self._with_paths, node))
        if isinstance(node, dict):
            return (
                str(self.folder / node[_INSIDE])
                if _INSIDE in node
                else {k: self._with_paths(v) for k, v in node.items()}
            )
        return node

    def fields(self, changes: Mapping[str, Mapping[str, Any]] | None = None) -> dict[str, Field]:
        fields = {}
        for name, stored in self.about["fields"].items():
            node = stored | ({"transform": ":".join(stored["transform"])} if stored.get("transform") else {})
            changed = (changes or {}).get(name, {})
            _require_same_classes(name, stored, changed)
            node |= ({"path": None} if "column" in changed and "path" in node else {}) | dict(changed)
            if "***" in str(node.get("path")):
                node["path"] = self._path_with_secrets(name, node["path"])
            stated = validated(lambda keys: component("field", keys), node, ("fields", name))
            is_old_chat = stored.get("type") == "chat" and "literal" not in stored
            field = fields[name] = build_field(name, as_in_format_1(stated) if is_old_chat else stated)
            queries.fit(field, {}, [], None)
        return fields

    def _path_with_secrets(self, name: str, path: str | list[str]) -> str | list[str]:
        """Returns a field's URL as the run beside this model has it."""
        config = self.folder.parent / "config.yaml"
        if is_run_folder(self.folder.parent) and config.is_file():
            tree = load_tree(config)
            stated = set_trees(tree).get(self.set_name, tree)["data"]["fields"].get(name, {}).get("path")
            if redacted_tree(stated) == path:
                return stated
        message = f"does not hold the password or query of {quote(path)}, so no file can be fetched from there."
        fix = f"give the whole URL as data.fields.{name}.path, or give each row its `{name}`."
        warn("secret-missing", message, fix, Place(display(self.folder)))
        return path

    def model(self, task: Task, packed: bool, compute: Compute) -> Network:
        """For the `Tasks` of several sets this is the whole model, and for one of those sets its part."""
        if is_onnx_folder(self.folder):
            return self._onnx_network(task)
        if isinstance(task, Tasks):
            return self._shared_network(packed, compute)
        if self.set_name:
            model = self._shared_network(packed, compute).of_set(self.set_name)
        else:
            model = self._network(task, packed, compute)
        if self.restores_fitted:
            restore_fitted(self.folder, model, task, self.about.get("has_fitted", False), self.set_name)
        return model

    def _shared_network(self, packed: bool, compute: Compute) -> SharedNetwork:
        if (packed, compute.dtype) not in self._shared:
            tasks = {}
            for name in self.sets:
                part = self.of_set(name)
                with silenced():  # These only describe their heads.
                    task_class, fields = registry.lookup("task", part.task_settings.type), part.fields()
                    tasks[name] = task_class(task_class.stored_settings(part.task_settings, fields), fields)
            network = self._network(Tasks(tasks), packed, compute)
            assert isinstance(network, SharedNetwork)
            self._shared[packed, compute.dtype] = network
        return self._shared[packed, compute.dtype]

    def _inputs(self) -> dict[str, Input]:
        return {name: Input(**_with_tuples(stored)) for name, stored in self.about["inputs"].items()}

    def _onnx_network(self, task: Task) -> Network:
        inputs = self._inputs()
        heads, network_of = heads_and_builder(task, inputs)
        backbone = OnnxBackbone(self.model_settings, Blueprint(inputs, heads, packed=False), self.folder)
        task.decisions = self.about["decisions"]
        task.review_decisions()
        return network_of(backbone).eval()

    def _network(self, task: Task, packed: bool, compute: Compute) -> Network:
        inputs = self._inputs()
        pretrained = Pretrained(self.folder, trains_new=self.about.get("trains_new_weights", False))
        heads, network_of = heads_and_builder(task, inputs)
        blueprint = Blueprint(inputs, heads, pretrained, packed, compute.dtype)
        with torch.random.fork_rng([]):
            model = network_of(registry.lookup("model", self.model_settings.type).build(self.model_settings, blueprint))
        trained = read_weights(self.folder, only_trained=True)
        model.unfreeze(trained.keys())
        stored, weights = trained | read_frozen(self.folder), all_weights(model)
        in_both = stored.keys() & weights.keys()
        if unfit := [
            name for name in stored | weights if name not in in_both or stored[name].shape != weights[name].shape
        ]:
            message = f"does not fit the model as it is built now: {listing(unfit, 3)}."
            fix = "use the settings and the plugin code that it was trained with."
            raise SennitError("weights-missing", message, fix, Place(display(self.folder)))
        with torch.no_grad():
            for name, tensor in stored.items():
                weights[name].copy_(tensor)
        model.finish_building()
        return model.eval()


def _require_same_classes(name: str, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """The order of `names` is that of the model's outputs, so another order would swap the classes."""
    names = changes.get("names")
    if names is not None and stored.get("names") and list(map(str, names)) != stored["names"]:
        message = f"data.fields.{name}.names cannot be changed: the model's outputs are {listing(stored['names'], 6)}."
        raise ConfigError("config-value", message, "leave the override out, or train another run with it.")


def _with_tuples(node: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in node.items()}


def all_weights(model: Network) -> dict[str, torch.Tensor]:
    engine = Engine(model, Compute(torch.device("cpu"), "fp32"))
    return engine.weights(trained=True) | engine.weights(trained=False)
