"""Says what each comparison of an ONNX export found. Each function returns a sentence for the model card."""

from sennit.errors import Place, SennitError, log, plural, warn
from sennit.interop.onnx.check import Comparison, UnreadRow
from sennit.interop.onnx.writing import OnnxFolder

_NOTICEABLE_IN_INT8 = 0.05


def _said(sentence: str) -> str:
    log.info("%s", sentence)
    return sentence


def check_graphs(comparison: Comparison, written: OnnxFolder, place: Place) -> str:
    """Raises if the folder holds another model than the trained one."""
    rows = f"{plural(len(comparison.expected), 'row')} {comparison.rows.origin}"
    try:
        gap = comparison.on_tensors(written.folder, written.quantities)
    except SennitError as error:
        raise _differs(f"its graph {error.findings[0].message.rstrip('.')}", place) from error
    if not gap.is_rounding:
        raise _differs(f"on {rows}, its results differ {gap}", place)
    unit = " A quantity's difference is a share of its largest value." if written.quantities else ""
    return _said(f"On {rows}, the export's results differ from the trained model's in fp32 {gap}.{unit}")


def _differs(cause: str, place: Place) -> SennitError:
    message = f"was not written, since the export is not the trained model: {cause}."
    return SennitError("export-differs", message, "deploy the run's model/ folder, which sennit.load opens.", place)


def check_example(comparison: Comparison, written: OnnxFolder, place: Place) -> str:
    try:
        gap = comparison.from_raw_rows(written.folder, written.about["graphs"], written.quantities)
    except UnreadRow as unread:
        # The cause may quote a cell, and the card is handed on.
        measured, detail = "example.py cannot read some of the raw rows.", f"example.py fails on {unread}."
    else:
        measured = detail = f"From raw rows through example.py, they differ {gap}."
        if gap.is_rounding:
            return _said(measured)
    fix = "give example.py plain numbers, ISO dates and pictures of 8 bits, or predict with sennit.load."
    warn("export-preprocessing", f"does not read every row as the trained model does. {detail}", fix, place)
    return measured


def check_int8(comparison: Comparison, written: OnnxFolder, place: Place) -> str:
    gap = comparison.on_tensors(written.folder, written.quantities)
    measured = f"With int8 weights, as this folder has them, the results differ {gap}."
    if gap.largest <= _NOTICEABLE_IN_INT8:
        return _said(measured)
    fix = "score its predictions on held-out rows before you deploy it, or leave out --int8."
    warn("export-inexact", f"differs noticeably from the trained model. {measured}", fix, place)
    return measured
