"""The order of an ONNX export: refuse, record the trained model's answers, trace, and compare."""

from pathlib import Path

from sennit.api.prediction import load
from sennit.errors import ConfigError, Place, SennitError, require, warn
from sennit.experiment.saved import SavedModel
from sennit.interop.export_rows import example_rows

_ROWS = 16


def export_onnx(run: Path, folder: Path, int8: bool, trust_code: bool, place: Place) -> tuple[str, list[str]]:
    """Fills `folder`. Returns how it is used, as Markdown, and what was measured, as sentences."""
    require("onnxruntime", "onnx")
    require("onnxscript", "onnx")  # It brings onnx and onnx_ir.
    from sennit.interop.onnx import verdicts
    from sennit.interop.onnx.check import Comparison
    from sennit.interop.onnx.usage import onnx_usage
    from sennit.interop.onnx.writing import OnnxFolder, require_exportable

    saved = SavedModel(run, trust_code)
    if saved.sets:
        fix = "deploy the run's model/ folder, or export a run of one task that starts from it with model.init_from."
        raise ConfigError("export-unsupported", "ONNX export takes no model with `sets`.", fix)
    predictor = load(run, device="cpu", precision="fp32", trust_code=trust_code)
    network, task, written = predictor.network, predictor._task, OnnxFolder(folder)
    require_exportable(network, task, predictor.fields)
    with example_rows(run, network, predictor.fields, trust_code, _ROWS) as rows:
        if not rows.batches:
            fix = "export it from its run folder, with the data in place."
            raise SennitError("export-unchecked", "was not written, since there are no rows to trace with.", fix, place)
        comparison = Comparison.of(task, network, rows)
        written.write(saved.folder, network, task, predictor.fields, rows.joined([0, -1]))
        measured = [check(comparison, written, place) for check in (verdicts.check_graphs, verdicts.check_example)]
        if int8 and written.to_int8():
            measured.append(verdicts.check_int8(comparison, written, place))
        elif int8:
            warn("setting-unused", "--int8 has no effect: the model has no large layer that it takes.", "leave it out.")
    pictures = {name: field_input.count for name, field_input in network.inputs.items()}
    return onnx_usage(written.about, pictures), measured
