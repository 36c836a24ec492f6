"""Whether a newly built model is the one that its config asks for."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from sennit.config.tree import Key
from sennit.errors import ConfigError, Finding, announce
from sennit.models import Network
from sennit.models.encoders import EncoderSettings
from sennit.models.ignored import Ignored


def report(model: Network, layout: str, placed: Callable[[Finding, Key], Finding], may_refuse: bool) -> None:
    """Names the settings that the model does not carry out.

    A run that is under way keeps the model that it began with, so there an error is only a warning.
    """
    findings = [placed(finding, key) for key, finding in (*_settings(model), *_layout(model, layout))]
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors and may_refuse:
        raise ConfigError.of(dict.fromkeys(errors))
    for finding in dict.fromkeys(findings):
        announce(replace(finding, severity="warning"))


def _settings(model: Network) -> Iterator[tuple[Key, Finding]]:
    for ignored in (*model.backbone.ignored_settings(), *_overridden_dropouts(model)):
        key = ("model", *ignored.key)
        message = f"{'.'.join(key)} {ignored.cause}."
        if ignored.changes_model:
            yield key, Finding("config-value", "error", message, ignored.fix)
        else:
            yield key, Finding("setting-unused", "warning", message, ignored.fix)
    for key in () if model.settings.init_from else _random_frozen(model):
        message = f"{'.'.join(key)} freezes weights that are random, since no checkpoint gives them."
        fix = "remove it, or start from a pretrained model or from model.init_from."
        yield key, Finding("weights-random", "warning", message, fix)


def _encoders(model: Network) -> dict[str, EncoderSettings]:
    return {name: settings for name, settings in model.settings.encoders.items() if settings}


def _overridden_dropouts(model: Network) -> Iterator[Ignored]:
    adapters: dict[tuple[str, ...], object] = {("lora",): getattr(model.settings, "lora", None)}
    adapters |= {("encoders", name, "lora"): encoder.lora for name, encoder in _encoders(model).items()}
    for key, lora in adapters.items():
        rate = getattr(lora, "dropout", 0)
        if rate and model.settings.dropout not in (None, rate):
            yield Ignored((*key, "dropout"), "is overridden by model.dropout", "remove one of the two.")


def _random_frozen(model: Network) -> Iterator[tuple[str, ...]]:
    if getattr(model.settings, "lora", None) and not getattr(model.settings, "pretrained", True):
        yield "model", "lora"
    for name in sorted(_encoders(model).keys() & model.inputs.keys()):
        settings = model.backbone.encoder_settings(model.settings, name)
        has_weights = model.inputs[name].modality != "regions"
        if has_weights and (settings.frozen or settings.lora) and not (settings.name and settings.pretrained):
            yield "model", "encoders", name, "frozen" if settings.frozen else "lora"


def _layout(model: Network, layout: str) -> Iterator[tuple[Key, Finding]]:
    if layout != "packed":
        return
    key, reasons = ("data", "layout"), model.backbone.padded_parts()
    for reason in reasons:
        yield key, Finding("config-value", "error", f"data.layout is packed, but {reason}.", "set it to auto.")
    if not reasons and not model.runs_packed:
        message = "data.layout is packed, which has no effect: this model has no transformer over padded tokens."
        yield key, Finding("setting-unused", "warning", message, "remove it.")
