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
from sennit.batch import Head, Input
from sennit.config.plugins import is_imported, load_plugins
from sennit.config.settings import component
from sennit.config.validation import validated
from sennit.data.fields.base import Field
from sennit.errors import Place, SennitError, first_line, listing
from sennit.files import atomically, display, read_versioned, write_json
from sennit.models import Blueprint, Model
from sennit.models.pretrained import Pretrained, report_loading
from sennit.tasks import Task
from sennit.training.devices import Compute
from sennit.training.engine import Engine

FORMAT = 1
WEIGHTS, _FROZEN, _ABOUT = "model.safetensors", "frozen.safetensors", "model.json"
_INSIDE = "$inside"


def build_field(name: str, settings: Any) -> Field:
    field = registry.lookup("field", settings.type)(
        **{key: getattr(settings, key) for key in settings.model_fields_set}
    )
    field.name = name
    return field


def save_model(folder: Path, engine: Engine, task: Task, plugins: list[str], step: int) -> None:
    """All ranks must call it. A kill at any moment leaves the earlier model or this one."""
    is_new = engine.ranks.on_first(lambda: not (folder / _ABOUT).exists())
    trained, fixed = engine.whole_weights(trained=True), engine.whole_weights(trained=False) if is_new else {}

    def write() -> None:
        if not is_new:
            with atomically(folder / WEIGHTS) as scratch:
                _write_weights(trained, scratch, step)
            return
        with atomically(folder, folder=True) as scratch:
            _write_weights(trained, scratch / WEIGHTS, step)
            if fixed:
                _write_weights(fixed, scratch / _FROZEN, 0)
            engine.model.blueprint.pretrained.save(scratch)
            write_json(scratch / _ABOUT, _describe(scratch, engine, task, plugins))

    engine.ranks.on_first(write)


def _write_weights(tensors: dict[str, torch.Tensor], path: Path, step: int) -> None:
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
    }


def model_folder(path: str | Path) -> Path:
    """From a run folder or a model folder."""
    for folder in (Path(path), Path(path) / "model"):
        if (folder / _ABOUT).is_file():
            return folder.absolute()
    is_run = (Path(path) / "summary.json").is_file()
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
        self.about = self._with_paths(read_versioned(self.folder / _ABOUT, FORMAT))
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
            field = fields[name] = build_field(
                name, validated(lambda each: component("field", each), node, ("fields", name))
            )
            field.fit_as({}, [], None)
        return fields

    def model(self, head: Head, packed: bool, compute: Compute) -> Model:
        inputs = {name: Input(**_with_tuples(given)) for name, given in self.about["inputs"].items()}
        blueprint = Blueprint(inputs, head, Pretrained(self.folder), packed, compute.dtype)
        with torch.random.fork_rng([]):
            model: Model = registry.lookup("model", self.model_settings.type)(self.model_settings, blueprint)
        stored, own = read_weights(self.folder), _own_weights(model)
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


def _own_weights(model: Model) -> dict[str, torch.Tensor]:
    engine = Engine(model, Compute(torch.device("cpu"), "fp32"))
    return engine.weights(trained=True) | engine.weights(trained=False)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        fix = "restore it from a copy."
        raise SennitError("file-damaged", f"cannot be read: {first_line(error)}.", fix, Place(display(path))) from error


def read_weights(folder: Path, only_trained: bool = False) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name in (WEIGHTS,) if only_trained or not (folder / _FROZEN).exists() else (WEIGHTS, _FROZEN):
        with _reading(folder / name):
            tensors |= load_file(folder / name)
    return tensors


@torch.no_grad()
def start_from(model: Model, run: Path) -> None:
    """Take the weights of an earlier run that match by name and shape. A head for other labels is left new."""
    folder = model_folder(run)
    stored, own = read_weights(folder), _own_weights(model)
    fields = read_versioned(folder / _ABOUT, FORMAT)["fields"].values()
    labels = [label for field in fields for label in field.get("names") or ()]
    if [label.rpartition(": ")[2] for label in labels] != [label.rpartition(": ")[2] for label in model.head.labels]:
        heads = [
            name for name, module in model.named_modules() if getattr(module, "out_features", None) == model.head.size
        ]
        stored = {
            k: v for k, v in stored.items() if not (k.rpartition(".")[0] in heads and k not in model.pretrained_names)
        }
    # The same BERT stands under other prefixes in other architectures.
    by_tail = {_tail(name): name for name in stored}
    pairs = {name: name if name in stored else by_tail.get(_tail(name), "") for name in own}
    pairs = {name: source for name, source in pairs.items() if source and stored[source].shape == own[name].shape}
    if not pairs:
        message = "has no weights that fit this model, so it would start from random ones."
        raise SennitError("weights-missing", message, "use the same model and encoders.", Place(display(run)))
    for name, source in pairs.items():
        if not own[name].is_meta:
            own[name].copy_(stored[source])
    report_loading(
        display(run), len(pairs), [name for name in own if name not in pairs], sorted(stored.keys() - pairs.values())
    )


def _tail(name: str) -> str:
    name = name.replace(".base_layer.", ".")
    for lead in ("model.bert.", "model.roberta.", "model.distilbert.", "encoders.text.body.", "model."):
        if name.startswith(lead):
            name = name.removeprefix(lead)
            break
    return name.replace("encoder.layer.", "layers.").replace("transformer.layer.", "layers.")
