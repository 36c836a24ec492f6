"""Writes config.md from the settings classes, api.md from the source, and the list of codes from troubleshooting.md.

Run it after changing a setting, a code, or a public signature or docstring: tests compare them.
"""

import inspect
import json
import re
import typing
from pathlib import Path

from pydantic import BaseModel

from sennit import registry
from sennit.config.accepting import CODES_FILE
from sennit.data.fields.base import FieldSettings
from sennit.data.sources.base import SourceSettings
from sennit.ensemble.settings import EnsembleSettings
from sennit.experiment.mixing import MixSettings
from sennit.experiment.schema import DataSettings, ExperimentSettings, SetSettings
from sennit.metrics import Metric
from sennit.models.base import ModelSettings
from sennit.models.encoders import EncoderSettings
from sennit.models.pretrained.lora import LoraSettings
from sennit.training.optimizer import OptimizerSettings, ScheduleSettings
from sennit.training.settings import TrainerSettings

SHARED = {"source": SourceSettings, "field": FieldSettings, "model": ModelSettings, "metric": Metric.Settings}


def table(title, settings, without=()):
    rows = []
    for key, field in settings.model_fields.items():
        if key in without or isinstance(field.default, BaseModel) or key in ("data", "model", "task"):
            continue
        is_choice = typing.get_origin(field.annotation) is typing.Literal
        choices = " or ".join(f"`{value}`" for value in typing.get_args(field.annotation)) + "." if is_choice else ""
        meaning = " ".join(f"{choices} {inspect.cleandoc(field.description or '')}".split()).replace("|", "\\|")
        rows.append(f"| `{key}` | {'' if field.is_required() else f'`{json.dumps(field.default)}`'} | {meaning} |")
    return [title, "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def reference():
    lines = ["# Config reference", "", "Generated from the settings classes by `docs/generate.py`.", ""]
    lines += [
        "Beside the keys below, the top level has `include`, `task`, `data`, `model`, `optimizer`, `schedule` and"
    ]
    lines += ["`trainer`. `{type: x}` can be written `x`. Other keys of `optimizer`, such as `betas`, go to torch.", ""]
    lines += table("## Top level", ExperimentSettings)
    sections = {"data": DataSettings, "optimizer": OptimizerSettings, "schedule": ScheduleSettings}
    for name, settings in (sections | {"trainer": TrainerSettings, "ensemble": EnsembleSettings}).items():
        lines += table(f"## {name}", settings)
    lines += ["## sets", "", "By name, each with its own `task` and `data`: see [Several tasks](several-tasks.md).", ""]
    lines += table("### A set", SetSettings) + table("### mix", MixSettings)
    for kind in ("task", "metric", "loss", "model", "field", "source", "callback"):
        shared = SHARED.get(kind)
        lines += [
            "## Losses" if kind == "loss" else f"## {kind.capitalize()}s",
            "",
            f"Types: {', '.join(f'`{name}`' for name in registry.built_in(kind))}.",
            "",
        ]
        lines += table(f"### Any {kind}", shared, ["type"]) if shared else []
        by_settings = {}
        for name in registry.built_in(kind):
            by_settings.setdefault(registry.lookup(kind, name).Settings, []).append(name)
        for settings, names in by_settings.items():
            lines += table(f"### {', '.join(names)}", settings, shared.model_fields if shared else ["type"])
        if kind == "model":
            lines += table("### An encoder", EncoderSettings) + table("### lora", LoraSettings)
    return "\n".join(lines)


def codes():
    page = Path(__file__).with_name("troubleshooting.md").read_text(encoding="utf-8")
    first_cells = [line.split("|")[1] for line in page.partition("## Codes")[2].splitlines() if line.startswith("| `")]
    return "".join(f"{code}\n" for code in sorted(set(re.findall(r"`([a-z-]+)`", "".join(first_cells)))))


if __name__ == "__main__":
    import api_reference  # It is found only when this file runs as a script.

    CODES_FILE.write_text(codes(), encoding="utf-8")
    Path(__file__).with_name("config.md").write_text(reference(), encoding="utf-8")
    Path(__file__).with_name("api.md").write_text(api_reference.reference(), encoding="utf-8")
