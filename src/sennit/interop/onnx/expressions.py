"""Writes small ONNX graphs as arithmetic. A plain number in an expression is a float64 constant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Union

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 20, 9
"""onnxruntime reads these from version 1.17 on."""

Operand = Union["Value", float, np.ndarray]
Shape = Sequence[int | str]


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _onnx_type(dtype: type) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, name: str, dtype: type, shape: Shape) -> None:
        """The arguments describe its one input."""
        self.input = Value(self, name)
        self._described_input = helper.make_tensor_value_info(name, _onnx_type(dtype), shape)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *operands: Operand, **attributes: object) -> "Value":
        names, output = [self.value(operand).name for operand in operands], f"node_{len(self._nodes)}"
        node = helper.make_node(operator, names, [output])
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self._nodes.append(node)
        return Value(self, output)

    def value(self, operand: Operand) -> "Value":
        if isinstance(operand, Value):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.float64)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return Value(self, self._constants[-1].name)

    def save(self, path: Path, outputs: Mapping[str, tuple["Value", Shape]]) -> None:
        """The outputs are float32."""
        nodes = self._nodes + [helper.make_node("Identity", [value.name], [key]) for key, (value, _) in outputs.items()]
        described = [
            helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, shape) for key, (_, shape) in outputs.items()
        ]
        graph = helper.make_graph(nodes, path.stem, [self._described_input], described, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        onnx.save(model, path)


@dataclass(frozen=True)
class Value:
    graph: Graph
    name: str

    def __add__(self, other: Operand) -> "Value":
        return self.graph("Add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return self.graph("Sub", self, other)

    def __mul__(self, other: Operand) -> "Value":
        return self.graph("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.graph("Div", self, other)

    def __lt__(self, other: Operand) -> "Value":
        return self.graph("Less", self, other)

    def to(self, dtype: type) -> "Value":
        return self.graph("Cast", self, to=_onnx_type(dtype))

    def floor(self) -> "Value":
        return self.graph("Floor", self)

    def round(self) -> "Value":
        """Halves go to the even side, as in Python."""
        return self.graph("Round", self)

    def at_least(self, other: Operand) -> "Value":
        return self.graph("Max", self, other)

    def at_most(self, other: Operand) -> "Value":
        return self.graph("Min", self, other)

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        return self.graph("Where", self, if_true, if_false)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.graph("Unsqueeze", self, integers(*axes))
