"""Finds the fastest route whose output equals that of the model as written, on each row alone."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from sennit.errors import SennitError, first_line
from sennit.memory import is_out_of_memory
from sennit.models.unpadded.hooks import Unpackable
from sennit.models.unpadded.routes import Outputs, Route, Runner, concatenated
from sennit.models.unpadded.rows import Rows, joined
from sennit.models.unpadded.selections import SELECTS_TOKENS, watched
from sennit.models.unpadded.trials import ordinary_tokens, with_compared_positions, with_ids

_ROUNDING_IN_FP32, _ROUNDING_IN_TF32, _ROUNDING_IN_HALF = 1e-4, 1e-2, 0.08
_USUAL_SCORE = 0.25
"""A few scores may all lie near zero, where their rounding errors do not."""
_STEPS = {
    Route.SHARED: "sharing the rows' beginnings",
    Route.PACKED: "packing",
    Route.NARROWED: "narrowing its head",
    Route.PADDED: "padding",
}


class Verdict(NamedTuple):
    route: Route
    cause: str | None = None
    """Why no faster route is taken, if that is worth telling."""


class Tolerance(NamedTuple):
    """How far two outputs may differ by rounding alone."""

    share: float
    least_size: float = 0.0

    def allows(self, expected: Sequence[torch.Tensor | None], found: Sequence[torch.Tensor | None]) -> bool:
        for first, second in zip(expected, found, strict=True):
            if first is None or second is None:
                continue
            if first.shape != second.shape:
                return False
            # A model may rule tokens out by giving them the lowest score there is.
            first, second = (torch.where(first.abs() < 1e4, tensor.float(), 0) for tensor in (first, second))
            size = max(float(first.norm()), self.least_size * first.numel() ** 0.5)
            if not float((first - second).norm()) <= self.share * size:
                return False
        return True


@contextmanager
def on_trial(model: nn.Module, device: torch.device, is_sharded: bool = False) -> Iterator[Tolerance]:
    """Within this, the model runs without dropout or gradients, and as exactly as its weights allow."""
    modes = {module: module.training for module in model.modules()}
    dtypes = {weight.dtype for weight in model.parameters()}
    if is_sharded and device.type == "cuda" and torch.is_autocast_enabled("cuda"):  # Layers are gathered in it.
        dtypes.add(torch.get_autocast_dtype("cuda"))
    halves, is_exact = dtypes & {torch.float16, torch.bfloat16}, dtypes == {torch.float32}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, min(halves, key=str, default=None), enabled=bool(halves)))
        if any(weight.requires_grad for weight in model.parameters()):  # A frozen model may be in a loader's thread.
            stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modes:
            module.training = False
        try:
            exact = Tolerance(_ROUNDING_IN_FP32 if device.type == "cpu" else _ROUNDING_IN_TF32)
            yield exact if is_exact else Tolerance(_ROUNDING_IN_HALF, _USUAL_SCORE)
        finally:
            for module, training in modes.items():
                module.training = training


def failure(route: Route, error: Exception) -> str:
    """Says why a route is not taken. Raises a lack of memory again, since that says nothing of the route."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, Unpackable):
        return str(error)
    return f"{_STEPS.get(route, 'a trial')} makes it raise {type(error).__name__}: {first_line(error)[:120]}"


class Proof:
    """One trial of a model's routes, on a few single rows of which the first is the longest."""

    def __init__(self, runner: Runner, rows: Sequence[Rows], pad_id: int, tolerance: Tolerance) -> None:
        self._runner, self._pad_id, self._tolerance = runner, pad_id, tolerance
        self._rows = list(map(with_compared_positions, rows))

    def verdict(self, routes: Sequence[Route], swaps_neighbours: bool = False) -> Verdict:
        """Takes the first of these routes that passes. The last is taken on trust."""
        try:
            parts, selects_tokens = watched(lambda row: self._runner.run(row, Route.ALONE, is_trial=True), self._rows)
            expected = concatenated(parts)
        except Exception as error:  # It may refuse a resized row, and take the real ones.
            return Verdict(routes[-1], failure(Route.ALONE, error))
        if selects_tokens:
            return Verdict(routes[-1], SELECTS_TOKENS)
        causes: dict[Route, str] = {}
        for route in routes[:-1]:
            if cause := self._objection(route, expected, swaps_neighbours):
                causes[route] = cause
            else:
                return Verdict(route, causes.get(Route.PACKED) or causes.get(Route.NARROWED))
        return Verdict(routes[-1], causes.get(Route.PADDED) or causes.get(Route.PACKED) or causes.get(Route.NARROWED))

    def _objection(self, route: Route, expected: Outputs, swaps_neighbours: bool) -> str | None:
        try:
            if route <= Route.PACKED and not swaps_neighbours:
                self._runner.audit(self._rows[0])
            if not self._tolerance.allows(expected, self._together(self._rows, route)):
                return f"{_STEPS[route]} would change its output"
            if route <= Route.PACKED and swaps_neighbours and self._leaks(route):
                return "packed rows would see each other"
        except Exception as error:  # An architecture may object to a shortcut in any way.
            return failure(route, error)
        return None

    def _together(self, rows: Sequence[Rows], route: Route) -> Outputs:
        return self._runner.run(joined(rows, self._pad_id), route, is_trial=True)

    def _leaks(self, route: Route) -> bool:
        """Other neighbours of the same lengths leave the rounding as it was, so this shows a far smaller effect."""
        *before, last = self._rows
        swapped = [with_ids(row, self._rows[0].ids.flip(1)[:, : row.ids.shape[1]]) for row in before]
        count = 0 if last.positions is None else int(last.positions.sum())
        outputs = []
        for neighbours in (before, swapped):
            tokens, rows = self._together([*neighbours, last], route)
            outputs.append([None if tokens is None else tokens[-count:], None if rows is None else rows[-1]])
        finer = self._tolerance._replace(share=self._tolerance.share / 10)
        return not finer.allows(*outputs)

    def require_causality(self) -> None:
        """Refuses a model whose guess at the next token depends on that token."""
        row = self._rows[1]
        changed = ordinary_tokens(row)[-4:]
        if not len(changed):
            return
        ids = row.ids.clone()
        ids[0, changed] = int(ids[0, -1])
        distances = changed[0] - np.arange(ids.shape[1])
        row = replace(row, positions=((distances > 0) & (distances <= 3))[None])
        try:
            first, second = (
                self._runner.run(version, Route.ALONE, True).tokens for version in (row, with_ids(row, ids))
            )
        except Exception as error:  # The real rows follow, and show whether the model takes any.
            failure(Route.ALONE, error)
            return
        assert first is not None and second is not None
        # Rounding can send one token to another expert, so a single changed guess proves nothing.
        if not any(self._tolerance.allows([one], [other]) for one, other in zip(first, second, strict=True)):
            message = f"{self._runner.name} sees the later tokens of a row, so it would learn to copy the next one."
            fix = "choose a model whose attention is causal. A BERT's is with model.config={is_decoder: true}."
            raise SennitError("model-unfit", message, fix)
