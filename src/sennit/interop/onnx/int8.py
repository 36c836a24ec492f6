"""Puts a backbone's large linear layers and embedding tables into 8 bits, with ONNX's standard operators.

Each token's activations get a scale of their own. onnxruntime's dynamic quantisation has one for the whole batch, so a
row's answer would depend on its neighbours. Convolutions, heads and the ensemble stay in fp32.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnx_ir.tape import Tape

_FEWEST_WEIGHTS = 4096
_LARGEST_WEIGHT = 64
"""A processor without VNNI adds two products in 16 bits, which larger weights would overflow."""
_TINY = 1e-12


def quantize(model: ir.Model) -> int:
    """Changes the model in place, and returns how many layers it replaced."""
    graph, count = model.graph, 0
    activations: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    for node in list(graph):
        if (weight := _weight(node)) is None:
            continue
        tape, (first, second) = Tape(), node.inputs
        assert first is not None and second is not None
        if node.op_type == "Gather":
            output = _lookup(tape, graph, weight, second)
        else:
            if first not in activations:  # Queries, keys and values share their input.
                activations[first] = _quantized_tokens(tape, graph, first)
            output = _product(tape, graph, *activations[first], weight)
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [output])
        count += 1
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return count


def _weight(node: ir.Node) -> np.ndarray | None:
    """Returns the matrix of a node that is worth replacing."""
    is_lookup = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
    if not (is_lookup or node.op_type == "MatMul") or "backbone" not in node.metadata_props.get("namespace", ""):
        return None
    value = node.inputs[0 if is_lookup else 1]
    tensor = value.const_value if value is not None else None
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != 2 or tensor.size < _FEWEST_WEIGHTS:
        return None
    return tensor.numpy()


def _constant(graph: ir.Graph, array: np.ndarray) -> ir.Value:
    name = f"int8_{len(graph.initializers)}"
    tensor = ir.tensor(array, name=name)
    value = ir.Value(name=name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor)
    graph.register_initializer(value)
    return value


def _rounded(graph: ir.Graph, weight: np.ndarray, axis: int, largest: int) -> tuple[ir.Value, ir.Value]:
    """Returns whole numbers, and the scales that they are multiplied by."""
    scales = np.abs(weight).max(axis, keepdims=True).clip(min=_TINY) / np.float32(largest)
    return _constant(graph, np.ascontiguousarray(np.rint(weight / scales), np.int8)), _constant(graph, scales)


def _lookup(tape: Tape, graph: ir.Graph, table: np.ndarray, ids: ir.Value) -> ir.Value:
    rows, scales = (tape.op("Gather", [part, ids]) for part in _rounded(graph, table, 1, 127))
    return tape.op("Mul", [tape.op("Cast", [rows], {"to": ir.DataType.FLOAT}), scales])


def _quantized_tokens(tape: Tape, graph: ir.Graph, values: ir.Value) -> tuple[ir.Value, ir.Value]:
    tiny, largest, one = (_constant(graph, np.array(number, np.float32)) for number in (_TINY, 127, 1))
    sizes = tape.op("ReduceMax", [tape.op("Abs", [values]), _constant(graph, np.array([-1], np.int64))])
    scales = tape.op("Div", [tape.op("Max", [sizes, tiny]), largest])
    return tape.op("QuantizeLinear", [tape.op("Div", [values, scales]), one, _middle(graph)]), scales


def _middle(graph: ir.Graph) -> ir.Value:
    return _constant(graph, np.array(128, np.uint8))


def _product(tape: Tape, graph: ir.Graph, tokens: ir.Value, token_scales: ir.Value, weight: np.ndarray) -> ir.Value:
    whole, scales = _rounded(graph, weight, 0, _LARGEST_WEIGHT)
    sums = tape.op("Cast", [tape.op("MatMulInteger", [tokens, whole, _middle(graph)])], {"to": ir.DataType.FLOAT})
    return tape.op("Mul", [tape.op("Mul", [sums, scales]), token_scales])
