"""What programs and stored runs rely on. Add to public.txt and the folders here, and change nothing that is in them."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import typer

import sennit
import sennit.data
from sennit import registry
from sennit.api.describing import json_schema
from sennit.cli import app
from sennit.config.loading import recipes
from tests.helpers import curve, refused

HERE = Path(__file__).parent
METHODS = {
    "Loader": "like set_epoch state_dict load_state_dict for_dataloader",
    "Predictor": "predict stream search zero_shot",
    "Batch": "to",
    "Sample": "rng",
    "Media": "of read",
    "FileSource": "parse",
    "Field": "load columns",
    "Model": "forward build_encoders",
    "Task": "counts losses step judge metrics predict",
    "Callback": "on_start on_step on_metrics on_checkpoint on_end",
}


def keys_of(schema, lead):
    for key, inner in schema.get("properties", {}).items():
        yield f"{lead}.{key}"
        yield from keys_of(inner, f"{lead}.{key}")


def public():
    for module in (sennit, sennit.data):
        for name in module.__all__:
            thing = getattr(module, name)
            yield f"{module.__name__}.{name}"
            calls = {name: thing} if name not in ("Predictor", "Sample", "Media") else {}
            for title, call in (
                calls | {f"{name}.{each}": getattr(thing, each) for each in METHODS.get(name, "").split()}
            ).items():
                yield f"{title}()"
                for at, each in enumerate(inspect.signature(call).parameters.values()):
                    place = at if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
                    yield f"{title}({place}: {each.name}{'' if each.default is each.empty else f'={each.default!r}'})"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"sennit {name} {flag}" for each in command.params for flag in each.opts)
    yield from keys_of(json_schema(), "config")
    for kind in ("source", "field", "model", "task", "callback"):
        for name in registry.built_in(kind):
            yield from (f"{kind} {name}.{key}" for key in registry.lookup(kind, name).Settings.model_fields)
    yield from (f"recipe {name}" for name in recipes())


def test_the_public_api_is_as_pinned():
    pinned, now = set((HERE / "public.txt").read_text().splitlines()), set(public())
    assert pinned - now == set(), "these were public, and must keep working"
    assert now - pinned == set(), "add these to public.txt"


def test_a_run_in_format_1_opens_predicts_and_resumes(cli):
    shutil.copytree(HERE / "format_1", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert [row["proba"] for row in sennit.load("run/model").predict("rows.jsonl")] == pytest.approx(
        expected["proba"], abs=1e-4
    )
    assert sennit.evaluate("run")["metrics"]["loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    assert [cli(command, "run")[0] for command in ("compare", "report")] == [0, 0]
    assert curve(sennit.train("run/config.yaml")) == pytest.approx(expected["losses"], abs=1e-4)
    Path("run/model/model.json").write_text(json.dumps({"format": 1000}))
    refused("format-newer", sennit.load, "run")
