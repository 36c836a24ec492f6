"""A number or date field's scaling, as a graph from one row's values, with NaN for a blank, to the field's arrays."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sennit.interop.onnx.expressions import Graph, Value, integers


def write_number_graph(steps: Mapping[str, Any], path: Path) -> None:
    scales, cycles = steps["scales"], np.array(steps.get("cycles", ()), np.float64)
    mean, std, unit = (np.array([scale[key] or 0.0 for scale in scales]) for key in ("mean", "std", "log_unit"))
    graph = Graph("values", np.float64, [len(scales)])
    is_blank = graph("IsNaN", graph.input)
    values = is_blank.choose(0, graph.input)
    transformed = graph("Where", unit > 0, _asinh(values / np.where(unit > 0, unit, 1)), values)
    scaled = is_blank.choose(0, ((transformed - mean) / std).at_least(-steps["limit"]).at_most(steps["limit"]))
    blanks, waves = is_blank.to(np.float64), 2 * len(scales) * len(cycles)
    if waves:
        scaled = graph("Concat", scaled, *_waves(values, is_blank, cycles), axis=0)
        blanks = graph("Concat", blanks, np.zeros(waves), axis=0)
    shape = [len(scales) + waves]
    graph.save(path, {"scaled": (scaled.to(np.float32), shape), "blank": (blanks.to(np.float32), shape)})


def _asinh(values: Value) -> Value:
    """onnxruntime has Asinh for float32 alone."""
    graph = values.graph
    return graph("Sign", values) * graph("Log", graph("Abs", values) + graph("Sqrt", values * values + 1))


def _waves(days: Value, is_blank: Value, cycles: np.ndarray) -> list[Value]:
    """Returns the sines, and then the cosines, of each column's place in each cycle."""
    graph, turns = days.graph, days.unsqueeze(1) / cycles
    angles = (turns - turns.floor()) * (2 * math.pi)
    waves = [(graph("Sin", angles + phase) * 1e6).round() / 1e6 for phase in (0, math.pi / 2)]
    return [graph("Reshape", is_blank.unsqueeze(1).choose(0, wave), integers(-1)) for wave in waves]
