"""The usage example in the model card of an ONNX export. Its cells are made up, so that no row of the data is in it."""

from collections.abc import Mapping
from pprint import pformat
from typing import Any

from sennit.interop.model_card import code, code_block, table

_CELLS = {"text": "Some text.", "number": 1, "date": "2024-12-31", "category": "a value"}


def onnx_usage(about: Mapping[str, Any], pictures: Mapping[str, int]) -> str:
    """`pictures` has how many each image field takes."""
    calls, rows = [], []
    for at, graph in enumerate(about["graphs"]):
        row: dict[str, object] = {}
        for name, field in graph["fields"].items():
            if field["type"] == "image":
                row[name] = ["picture.jpg"] * pictures[name]
            elif field["type"] == "arrays":
                row |= dict.fromkeys(field["inputs"], ...)
            else:
                row |= dict.fromkeys(field["columns"], _CELLS[field["type"]])
        shown = pformat(row, width=100, sort_dicts=False).replace(": Ellipsis", ": ...").replace("\n", "\n      ")
        calls += [f"row = {shown}", f'print(predict(".", row{f", graph={at}" if at else ""}))']
        inputs = [key for field in graph["fields"].values() for key in field["inputs"]]
        rows.append([code(graph["file"]), ", ".join(map(code, inputs)), ", ".join(map(code, graph["results"]))])
    return "\n\n".join(
        [
            "Run this in the folder. It needs onnxruntime, tokenizers, Pillow and NumPy.",
            code_block("python", "\n".join(["from example import predict\n", *calls])),
            "`sennit predict`, `sennit serve` and `sennit.load` take the folder too.",
            "onnx.json says how each field prepares a row. A graph takes any number of rows at once.",
            table(["Graph", "Inputs", "Results"], rows),
        ]
    )
