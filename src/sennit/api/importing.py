"""Brings a checkpoint or a config over from MMF."""

import os
from pathlib import Path
from typing import Any

import yaml

from sennit.config.interpolation import escaped
from sennit.errors import ConfigError, Place, listing, log, note, plural, warn
from sennit.experiment.imported import RECORD
from sennit.experiment.schema import from_tree
from sennit.files import atomically, display, write_text
from sennit.interop.mmf.checkpoints import YAML_SUFFIXES, read_checkpoint
from sennit.interop.mmf.config import open_config
from sennit.interop.mmf.experiment import translate
from sennit.interop.mmf.leftovers import report_leftovers
from sennit.interop.mmf.model_folder import ModelImport
from sennit.interop.mmf.weights import Outcome

PathLike = str | os.PathLike[str]


def import_mmf(
    source: PathLike,
    output: PathLike,
    *overrides: str,
    text_model: PathLike | None = None,
    features: PathLike | None = None,
    answers: PathLike | None = None,
    config: PathLike | None = None,
    includes: PathLike | None = None,
    text_keeps_cls: bool = False,
) -> Path:
    """Writes an MMF checkpoint as a model in a new folder, or an MMF config as a new file, and returns its path.

    `overrides` are keys of MMF's config, as on its command line. `includes` is the folder that included files are in.
    """
    source, output = Path(source), Path(output)
    if output.exists() and not (output.is_dir() and not any(output.iterdir()) and source.suffix not in YAML_SUFFIXES):
        raise ConfigError("output-occupied", "exists.", "choose another output, or remove it.", Place(display(output)))
    name = None if text_model is None else os.fspath(text_model)
    name = str(Path(name).absolute()) if name and Path(name).is_dir() else name
    features, answers, config, includes = map(_path, (features, answers, config, includes))
    for option, path in (("features", features), ("answers", answers)):
        if path and not path.exists():
            raise ConfigError("source-missing", "does not exist.", f"correct --{option}.", Place(display(path)))
    checkpoint = None if source.suffix in YAML_SUFFIXES else read_checkpoint(source, config)
    if config and not checkpoint:
        raise ConfigError("config-value", "--config names the config of a checkpoint.", "leave it out.")
    file = (checkpoint.config_file or checkpoint.path) if checkpoint else source
    stated = open_config(file, checkpoint.embedded_config if checkpoint else None, includes, overrides)
    if text_keeps_cls and stated.model != "mmbt":
        raise ConfigError("config-value", f"--text-keeps-cls is for mmbt, and this is {stated.model}.", "leave it out.")
    changes = {"text_keeps_cls": True} if text_keeps_cls else {}
    if checkpoint is None:
        tree = translate(stated, name, features, answers)
        tree["model"] |= changes
        from_tree(tree)
        report_leftovers(stated)
        write_text(output, f"# From MMF's {source.name}.\n{_as_yaml(tree)}")
        log.info("Wrote %s. Try it with `sennit check %s`.", display(output), display(output))
        return output
    plan, final = ModelImport(checkpoint, stated, name, features, answers), output.absolute()
    plan.model.settings |= changes
    if output.exists():
        output.rmdir()
    with atomically(final, folder=True) as scratch:
        outcome = plan.write(scratch.absolute(), final)
        tree = plan.tree(final / "model")
        tree["model"]["init_from"] = str(final)
        write_text(scratch / "config.yaml", _as_yaml(tree | {"trainer": {"precision": "fp32"}, "output": str(final)}))
    report_leftovers(stated, only_model=True)
    _report(plan, outcome, output)
    return output


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _as_yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(escaped(tree), sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def _report(plan: ModelImport, outcome: Outcome, output: Path) -> None:
    config = plan.config
    log.info("Imported %s of MMF's %s into %s.", plural(outcome.used, "weight"), config.model, display(output))
    for reason, names in outcome.without_effect.items():
        log.info("Left out, since %s: %s.", reason, listing(names, 4))
    if outcome.unknown:
        message = f"holds {plural(len(outcome.unknown), 'weight')} that MMF's {config.model} does not have: "
        fix = f"if your own code used them, the outputs differ. All are listed in {display(output / 'model' / RECORD)}."
        warn("weights-unused", f"{message}{listing(outcome.unknown, 8)}.", fix, plan.place)
    if len(config.datasets) > 1:
        note("mmf-assumed", f"it was trained on {listing(config.datasets)}, and reads rows as those of the first.")
    if plan.model.regions:
        where = f"It reads them from {display(plan.features)}." if plan.features else "None were found here."
        message = f"this model needs features from the detector that it was trained on, and takes no images. {where}"
        note("features-needed", message, "to read another file, give predict or eval data.fields.regions.file=PATH.")
    if config.model == "mmbt" and not plan.model.settings.get("text_keeps_cls"):
        message = "the text goes in as in MMF since October 2020. Its model zoo's MMBTs were trained before that."
        note("mmf-assumed", message, "for the inputs of that time, import with --text-keeps-cls.")
