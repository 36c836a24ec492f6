"""The model folder: weights, labels and preprocessing. It moves alone, and holds no pickle.

model.json            the format version, and the settings of task, model and fields
model.safetensors     the trained weights; replaced whenever a better model is found
frozen.safetensors    the other weights, if there are any
parts.json            the configs of the pretrained parts
fields/, plugins/     tokenizers and processors; copies of the user's code, which runs only if trusted
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sennit import __version__, registry
from sennit.batch import Input
from sennit.config.loading import load_tree
from sennit.config.plugins import is_imported, load_plugins
from sennit.config.settings import component
from sennit.config.validation import validated
from sennit.data.fields.base import Field
from sennit.errors import Place, SennitError, first_line, listing, quote, redacted_tree, warn
from sennit.files import atomically, display, is_run_folder, read_versioned, write_json
from sennit.models import Blueprint, Model
from sennit.models.pretrained.loading import Pretrained
from sennit.tasks import Task
from sennit.training.devices import Compute
from sennit.training.engine import Engine

FORMAT = 1
WEIGHTS, FROZEN, ABOUT = "model.safetensors", "frozen.safetensors", "model.json"
_INSIDE = "$inside"


def build_field(name: str, settings: Any) -> Field:
    field = registry.lookup("field", settings.type)(
        **{key: getattr(settings, key) for key in settings.model_fields_set}
    )
    field.name = name
    return field


def save_model(folder: Path, engine: Engine, task: Task, plugins: list[str], step: int) -> None:
    """All ranks must call it. A kill at any moment leaves the earlier model or this one."""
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
                write_weights(fixed, scratch / FROZEN, 0)
            engine.model.blueprint.pretrained.save(scratch)
            write_json(scratch / ABOUT, _describe(scratch, engine, task, plugins))

    engine.ranks.on_first(write)


def write_weights(tensors: dict[str, torch.Tensor], path: Path, step: int) -> None:
    try:
        save_file(tensors, path, {"step": str(step)})
    except SafetensorError as error:
        raise OSError(first_line(error)) from error


def _describe(folder: Path, engine: Engine, task: Task, plugins: list[str]) -> dict[str, Any]:
    def inside(value: Any) -> Any:
        return {_INSIDE: value.relative_to(folder).as_posix()} if isinstance(value, Path) else value

    def copied(code: str) -> Any:
        """A module by its name, and a file as a copy."""
        if not code.endswith(".py"):
            return code
        copy = folder / "plugins" / str(len(list(folder.glob("plugins/*")))) / Path(code).name
        copy.parent.mkdir(parents=True)
        return inside(Path(shutil.copyfile(code, copy)))

    fields = {}
    for at, (name, field) in enumerate(task.fields.items()):
        fields[name] = {key: inside(value) for key, value in field.save(folder / "fields" / str(at)).items()}
        if path := fields[name].get("path"):  # The model folder is meant to be handed on.
            fields[name]["path"] = redacted_tree(path)
        if transform := fields[name].get("transform"):
            home, _, function = transform.rpartition(":")
            fields[name]["transform"] = [copied(home), function]
    model = engine.model
    return {
        "format": FORMAT,
        "sennit": __version__,
        "plugins": list(map(copied, plugins)),
        "task": task.settings.model_dump(mode="json"),
        "model": model.settings.model_dump(mode="json") | {"init_from": None},
        "fields": fields,
        "inputs": {name: asdict(given) for name, given in model.inputs.items()},
        "precision": engine.compute.precision,
        "trains_new_weights": model.blueprint.pretrained.trains_new,
    }


def model_folder(path: str | Path) -> Path:
    """From a run folder or a model folder."""
    for folder in (Path(path), Path(path) / "model"):
        if (folder / ABOUT).is_file():
            return folder.absolute()
    is_run = is_run_folder(path)
    fix = "train it until its first evaluation." if is_run else "give a run folder, or the model/ folder of one."
    raise SennitError("run-missing", "holds no trained model.", fix, Place(display(path)))


def require_trust(code: list[str], trusted: bool, place: Path) -> None:
    if not trusted and (unknown := [Path(each).name for each in code if not is_imported(each)]):
        message = f"needs the code in {listing(unknown)}, which can do anything that you can."
        fix = "if you trust it, pass --trust-code, or trust_code=True from Python."
        raise SennitError("code-untrusted", message, fix, Place(display(place)))


class SavedModel:
    def __init__(self, path: str | Path, trust_code: bool = False) -> None:
        self.folder = model_folder(path)
        self.about = self._with_paths(read_versioned(self.folder / ABOUT, FORMAT))
        self._fields = self.about["fields"]
        transforms = [each["transform"] for each in self._fields.values() if each.get("transform")]
        # Any function of a module that is already imported could be named, so a transform always needs trust.
        require_trust(self.about["plugins"] + [":".join(each) for each in transforms], trust_code, self.folder)
        load_plugins(self.about["plugins"])
        self.task_settings = validated(lambda node: component("task", node), self.about["task"], ("task",))
        self.model_settings = validated(lambda node: component("model", node), self.about["model"], ("model",))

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
        for name, stored in self._fields.items():
            node = stored | ({"transform": ":".join(stored["transform"])} if stored.get("transform") else {})
            own = (changes or {}).get(name, {})
            node |= ({"path": None} if "column" in own and "path" in node else {}) | dict(own)
            if "***" in str(node.get("path")):
                node["path"] = self._path_with_secrets(name, node["path"])
            field = fields[name] = build_field(
                name, validated(lambda each: component("field", each), node, ("fields", name))
            )
            field.fit_as({}, [], None)
        return fields

    def _path_with_secrets(self, name: str, path: str | list[str]) -> str | list[str]:
        """A field's URL as the run beside this model has it."""
        config = self.folder.parent / "config.yaml"
        if is_run_folder(self.folder.parent) and config.is_file():
            stated = load_tree(config)["data"]["fields"].get(name, {}).get("path")
            if redacted_tree(stated) == path:
                return stated
        message = f"does not hold the password or query of {quote(path)}, so no file can be fetched from there."
        fix = f"give the whole URL as data.fields.{name}.path, or give each row its `{name}`."
        warn("secret-missing", message, fix, Place(display(self.folder)))
        return path

    def model(self, task: Task, packed: bool, compute: Compute) -> Model:
        inputs = {name: Input(**_with_tuples(given)) for name, given in self.about["inputs"].items()}
        pretrained = Pretrained(self.folder, trains_new=self.about.get("trains_new_weights", False))
        blueprint = Blueprint(inputs, task.head, pretrained, packed, compute.dtype)
        with torch.random.fork_rng([]):
            model: Model = registry.lookup("model", self.model_settings.type)(self.model_settings, blueprint)
        trained = read_weights(self.folder, only_trained=True)
        model.unfreeze(trained.keys())
        stored, own = trained | _read_frozen(self.folder), all_weights(model)
        if unfit := [
            name
            for name in stored | own
            if name not in stored or name not in own or stored[name].shape != own[name].shape
        ]:
            message = f"does not fit the model as it is built now: {listing(unfit, 3)}."
            raise SennitError(
                "weights-missing", message, "use the plugin code that it was trained with.", Place(display(self.folder))
            )
        with torch.no_grad():
            for name, tensor in stored.items():
                own[name].copy_(tensor)
        model.settle()
        return model.eval()


def _with_tuples(node: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in node.items()}


def all_weights(model: Model) -> dict[str, torch.Tensor]:
    engine = Engine(model, Compute(torch.device("cpu"), "fp32"))
    return engine.weights(trained=True) | engine.weights(trained=False)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        fix = "restore it from a copy."
        raise SennitError("file-damaged", f"cannot be read: {first_line(error)}.", fix, Place(display(path))) from error


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    with _reading(path):
        return load_file(path)


def _read_frozen(folder: Path) -> dict[str, torch.Tensor]:
    return read_tensors(folder / FROZEN) if (folder / FROZEN).exists() else {}


def read_weights(folder: Path, only_trained: bool = False) -> dict[str, torch.Tensor]:
    return read_tensors(folder / WEIGHTS) | ({} if only_trained else _read_frozen(folder))
