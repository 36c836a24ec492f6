"""Loads an exported folder with transformers' Auto classes alone, and compares it with the trained model.

Given the same tensors, the two must agree, or the export is another model. Given raw rows, they differ by whatever the
exported tokenizer and processor do otherwise than the fields, which is measured and said.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sennit.data.fields.exporting import Processors
from sennit.errors import Place, SennitError, first_line, listing, log, plural, warn
from sennit.interop.export_probes import WHOLE, Probe, Reference, Tensors, run_model, weight_digests
from sennit.models.pretrained.loading import quietly

_ROUNDING = 1e-3
"""As a share of the outputs' size. Merging adapters in fp32 costs about 1e-6."""
_NOTICEABLE = 0.02
"""In probability or cosine. Resizing in another order, or a crop one pixel aside, mostly stays below it."""


def _processed_arguments(probe: Probe, processors: Processors) -> dict[str, Tensors]:
    """Prepares a row with the exported preprocessing, called as transformers' documentation calls it."""
    arguments = {}
    for tower, prepared in probe.arguments.items():
        arguments[tower] = {key: value for key, value in prepared.items() if not isinstance(value, torch.Tensor)}
    for name, call in probe.calls.items():
        assert call
        arguments[name if name in arguments else WHOLE].update(call(processors))
    return arguments


@torch.no_grad()
def check_export(folder: Path, reference: Reference, place: Place) -> list[str]:
    """Raises if the folder holds another model than the trained one. Returns what it measured, as sentences."""
    with quietly(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        model = _load(folder, reference, place)
        if model is None:
            return []
        digests = weight_digests(model) if reference.weights else {}
        if changed := [name for name, digest in digests.items() if reference.weights.get(name) != digest]:
            raise _differs(f"transformers loads other weights from it: {listing(changed, 3)}", reference, place)
        if not reference.probes:
            message = "was not run against the trained model, since there are no rows to try it on."
            warn("export-unchecked", message, "export it from its run folder, with the data in place.", place)
            return []
        gap = max(_relative_gap(probe, run_model(model, probe.arguments)) for probe in reference.probes)
        if not gap <= _ROUNDING:
            raise _differs(f"on the same tensors, its outputs differ by {gap:.1%}", reference, place)
        rows = f"{plural(len(reference.probes), 'row')} {reference.origin}"
        measured = f"On {rows}, the export's outputs differ from the trained model's by {gap:.1e} of their size."
        log.info("%s", measured)
        return [measured, _check_preprocessing(model, Processors(folder), reference, place)]


def _differs(cause: str, reference: Reference, place: Place) -> SennitError:
    fix = "use the run's model/ folder, which sennit.load opens anywhere. If LoRA adapts tied layers, try --adapter."
    if reference.base:
        base = reference.base.name
        fix = f"leave out --adapter: the frozen weights are not those of {base}, or peft cannot hold the rest."
    message = f"was not written, since the export is not the trained model: {cause}."
    return SennitError("export-differs", message, fix, place)


def _load(folder: Path, reference: Reference, place: Place) -> Any:
    """Returns None if an adapter's base is out of reach."""
    import transformers
    from peft import PeftModel

    auto = getattr(transformers, reference.auto_class)
    try:
        if not reference.base:
            return auto.from_pretrained(folder, trust_remote_code=False, use_kernels=False).eval()
        try:
            base = reference.base.load(auto, folder)
        except (OSError, ValueError) as error:
            message = f"was not run against the trained model, since its base cannot be loaded: {first_line(error)}."
            warn("export-unchecked", message, "make the base available, or leave out --adapter.", place)
            return None
        return PeftModel.from_pretrained(base, folder).get_base_model().eval()
    except (OSError, ValueError, RuntimeError, TypeError, KeyError) as error:
        raise _differs(f"transformers cannot load it: {first_line(error)}", reference, place) from error


def _relative_gap(probe: Probe, outputs: list[torch.Tensor]) -> float:
    gaps = [(ours - theirs).norm() / (ours.norm() + 1e-3) for ours, theirs in zip(probe.outputs, outputs, strict=True)]
    return float(torch.stack(gaps).nan_to_num(torch.inf).max())


def _check_preprocessing(model: Any, processors: Processors, reference: Reference, place: Place) -> str:
    limits, (what, measure) = list(reference.limits), _measure(reference)
    gaps, measured = [], "The difference cannot be measured."
    for probe in reference.probes if all(reference.probes[0].calls.values()) else ():
        try:
            arguments = _processed_arguments(probe, processors)
            outputs = run_model(model, arguments)
        except Exception as error:  # Pillow, a template, a processor and the model each refuse a row in their own ways.
            limits.append(f"transformers fails on the row at {probe.place}: {first_line(error)[:200]}")
            break
        if not _has_same_tokens(probe.arguments, arguments):
            limits.append("the exported tokenizer gives other tokens")
        gaps.append(max(measure(ours, theirs) for ours, theirs in zip(probe.outputs, outputs, strict=True)))
    if gaps:
        measured = f"From raw rows through its own preprocessing, {what} by up to {max(gaps):.4f}."
    if not limits and max(gaps) <= _NOTICEABLE:
        log.info("%s", measured)
        return measured
    causes = "; ".join(dict.fromkeys(limits)) or "transformers decodes, resizes and rounds pictures in its own way"
    message = f"does not prepare its input as the trained model does: {causes}. {measured}"
    warn("export-preprocessing", message, "do those steps in your own code, or predict with sennit.load.", place)
    return f"It {message}"


def _has_same_tokens(ours: dict[str, Tensors], theirs: dict[str, Tensors]) -> bool:
    with_tokens = [tower for tower, arguments in ours.items() if "input_ids" in arguments]
    return all(torch.equal(ours[tower]["input_ids"], theirs[tower]["input_ids"]) for tower in with_tokens)


def _measure(reference: Reference) -> tuple[str, Callable[[torch.Tensor, torch.Tensor], float]]:
    """Returns a difference between two outputs in terms that a user can judge, and its name."""
    if reference.auto_class == "AutoModel":
        return "an embedding's cosine with the trained one falls", _cosine_distance

    def in_probability(ours: torch.Tensor, theirs: torch.Tensor) -> float:
        if ours.shape != theirs.shape:  # Other tokens, of which only the last positions correspond.
            ours, theirs = ours[:, -1], theirs[:, -1]
        if reference.multi_label:
            return float((ours.sigmoid() - theirs.sigmoid()).abs().max())
        return float((ours.softmax(-1) - theirs.softmax(-1)).abs().max())

    return "a probability differs", in_probability


def _cosine_distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return abs(1 - float(ours[0] @ theirs[0]))
