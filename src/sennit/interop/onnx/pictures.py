"""An image field's resizing, fitting and normalising, as a graph from a decoded picture to `pixel_values`.

It gives the very bytes of data/fields/image/pixels.py. ONNX's own Resize and Pillow's round otherwise than torch does,
and one step in a few pixels moves a model's answers by far more than an export may differ.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sennit.data.fields.image.pixels import MOST_STRETCH
from sennit.interop.onnx.expressions import Graph, Value, integers

Size = tuple[Value, Value]
_MOST_BITS = 22


def write_picture_graph(steps: Mapping[str, Any], path: Path) -> None:
    graph = Graph("picture", np.uint8, ["height", "width", 3])
    pixels, size = graph.input, (graph.value(steps["size"][0]), graph.value(steps["size"][1]))
    if steps["presize"]:
        height, width = _size(pixels)
        scale = (graph.value(steps["presize"]) / height.at_most(width)).at_most(1)
        pixels = _resize(pixels, ((height * scale).round(), (width * scale).round()))
    if steps["resize"]:
        pixels = _centre(_resize_as_torchvision(pixels, steps["resize"]), size)
    elif steps["fit"] == "stretch":
        pixels = _resize(pixels, size)
    else:
        pixels = _pad(pixels, size, steps["mean"]) if steps["fit"] == "pad" else _crop(pixels, size)
    mean, std = (np.array(steps[key]).reshape(3, 1, 1) for key in ("mean", "std"))
    values = graph("Transpose", pixels, perm=[2, 0, 1]).to(np.float32)
    values = values * (1 / (255 * std)).astype(np.float32) + (-mean / std).astype(np.float32)
    graph.save(path, {"pixel_values": (values, [3, *steps["size"]])})


def _size(pixels: Value) -> Size:
    shape = pixels.graph("Shape", pixels).to(np.float64)
    return pixels.graph("Gather", shape, np.array(0, np.int64)), pixels.graph("Gather", shape, np.array(1, np.int64))


def _listed(*numbers: Value) -> Value:
    return numbers[0].graph("Concat", *(number.to(np.int64).unsqueeze(0) for number in numbers), axis=0)


def _centre(pixels: Value, size: Size) -> Value:
    top, left = (((have - want) / 2).round().at_least(0) for have, want in zip(_size(pixels), size, strict=True))
    return pixels.graph("Slice", pixels, _listed(top, left), _listed(top + size[0], left + size[1]), integers(0, 1))


def _crop(pixels: Value, size: Size) -> Value:
    graph, (height, width), (high, wide) = pixels.graph, _size(pixels), size
    longest = graph("Ceil", width * MOST_STRETCH * high / wide), graph("Ceil", height * MOST_STRETCH * wide / high)
    pixels = _centre(pixels, longest)
    height, width = _size(pixels)
    covering = (wide * height / width).floor().at_least(high), (high * width / height).floor().at_least(wide)
    return _centre(_resize(pixels, covering), size)


def _pad(pixels: Value, size: Size, mean: list[float]) -> Value:
    graph, (height, width), (high, wide) = pixels.graph, _size(pixels), size
    scale = (high / height).at_most(wide / width)
    inner = (height * scale).round().at_least(1), (width * scale).round().at_least(1)
    top, left, none = ((high - inner[0]) / 2).floor(), ((wide - inner[1]) / 2).floor(), graph.value(0)
    bars = _listed(top, left, none, high - inner[0] - top, wide - inner[1] - left, none)
    colour = np.rint(np.clip(mean, 0, 1) * 255).astype(np.int32)
    return graph("Pad", _resize(pixels, inner).to(np.int32) - colour, bars) + colour


def _resize_as_torchvision(pixels: Value, to: int | list[int]) -> Value:
    if not isinstance(to, int):
        return _resize(pixels, (pixels.graph.value(to[0]), pixels.graph.value(to[1])), as_pillow=True)
    height, width = _size(pixels)
    longest = height.at_most(width) * MOST_STRETCH
    pixels = _centre(pixels, (longest, longest))
    height, width = _size(pixels)
    size = (height * to / width).floor().at_least(to), (width * to / height).floor().at_least(to)
    return _resize(pixels, size, as_pillow=True)


def _resize(pixels: Value, size: Size, as_pillow: bool = False) -> Value:
    """Resizes by torch's bicubic filter, or by Pillow's bilinear one. Both round between their two passes."""
    if as_pillow and _pillow_chooses_its_order():
        height, width = _size(pixels)
        goes_down_first = ((width - size[1]) * 2).at_least(0) < height - size[0]
        pixels = _resize_rows(pixels, goes_down_first.choose(size[0], height), as_pillow)
    for length in reversed(size):
        pixels = _resize_rows(pixels.graph("Transpose", pixels, perm=[1, 0, 2]), length, as_pillow)
    return pixels


def _pillow_chooses_its_order() -> bool:
    """Earlier releases always go across first, as torch does. Later ones go down first where that saves much more."""
    tall = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 20), np.uint8))
    bilinear = Image.Resampling.BILINEAR
    return tall.resize((15, 30), bilinear) != tall.resize((15, 90), bilinear).resize((15, 30), bilinear)


def _resize_rows(pixels: Value, count: Value, as_pillow: bool) -> Value:
    graph, (have, _) = pixels.graph, _size(pixels)
    scale = have / count
    spread = scale.at_least(1)
    support = spread * (1 if as_pillow else 2)
    centres = ((graph("Range", 0, count, 1) + 0.5) * scale).unsqueeze(1)
    firsts = (centres - support + 0.5).floor().at_least(0)
    ends = (centres + support + 0.5).floor().at_most(have)
    sources = firsts + graph("Range", 0, graph("Ceil", support) * 2 + 1, 1)  # [count, taps]
    distances = graph("Abs", (sources - centres + 0.5) * graph("Pow", spread, -1))
    weights = (sources < ends).choose((graph.value(1) - distances).at_least(0) if as_pillow else _cubic(distances), 0)
    weights = weights / graph("ReduceSum", weights, integers(1))
    unit = graph.value(2**_MOST_BITS) if as_pillow else _unit_for_16_bits(weights)
    whole = graph("Sign", weights) * (graph("Abs", weights) * unit + 0.5).floor()
    taps = graph("Gather", pixels, sources.at_most(have - 1).to(np.int64), axis=0).to(np.int32)
    sums = graph("ReduceSum", taps * whole.to(np.int32).unsqueeze(2, 3), integers(1), keepdims=0)
    rounded = (sums + (unit / 2).to(np.int32)) / unit.to(np.int32)
    return rounded.at_least(np.array(0, np.int32)).at_most(np.array(255, np.int32)).to(np.uint8)


def _cubic(distances: Value) -> Value:
    """Keys' filter, with a = -0.5."""
    near = (distances * 1.5 - 2.5) * distances * distances + 1
    far = (((distances - 5) * distances + 8) * distances - 4) * -0.5
    return (distances < 1).choose(near, (distances < 2).choose(far, 0))


def _unit_for_16_bits(weights: Value) -> Value:
    """Returns the largest power of two by which every weight still fits an int16."""
    graph, units = weights.graph, 2.0 ** np.arange(_MOST_BITS + 1)
    fits = (graph("ReduceMax", weights, keepdims=0) * units + 0.5).floor() < 2**15
    return graph("ReduceMax", fits.choose(units, 1), keepdims=0)
