"""The ways to run a transformers model on a batch, from the fastest to the model as written on one row at a time."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch

from sennit.batch import to_device
from sennit.errors import SennitError
from sennit.models.unpadded.hooks import BodyHooks, Reshape, Shortcut, is_causal
from sennit.models.unpadded.packing import Layout, Packing, Padding
from sennit.models.unpadded.rows import Rows
from sennit.models.unpadded.shortcuts import SharedPrefixes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Purpose = Literal["states", "classes", "masked_tokens", "next_tokens"]
"""What is read from a model: its last states, or the scores of one of its heads."""
_REQUIRED_TYPES = re.compile(r"`(\w*token_type_ids)` is required")


class Route(IntEnum):
    SHARED = 0
    """Packed, and a beginning that rows share is run once."""
    PACKED = 1
    """Without padding. The head is narrowed too."""
    NARROWED = 2
    """Padded, and the head is given only the states that are needed."""
    PADDED = 3
    """As transformers runs it, with nothing attached."""
    ALONE = 4
    """The same for each row by itself, without padding. All other routes must equal this one."""


class Outputs(NamedTuple):
    tokens: torch.Tensor | None = None
    """[wanted tokens, ...] in row order, or [batch, length, ...] where all are wanted."""
    rows: torch.Tensor | None = None
    """[batch, ...]"""


def _read(output: Any, purpose: Purpose) -> Outputs:
    if purpose == "states":
        return Outputs(output.last_hidden_state)
    if purpose == "classes":
        return Outputs(rows=output.logits)
    if "prediction_logits" in output:
        return Outputs(output.prediction_logits, output.seq_relationship_logits)
    return Outputs(output.logits)


def concatenated(parts: Sequence[Outputs]) -> Outputs:
    return Outputs(
        *(None if any(part is None for part in tensors) else torch.cat(tensors) for tensors in zip(*parts, strict=True))
    )


class Runner:
    """Runs a model by any route, whether or not that route is right for it."""

    def __init__(self, model: "PreTrainedModel", body: "PreTrainedModel", purpose: Purpose, name: str) -> None:
        self.model, self.hooks, self.purpose, self.name = model, BodyHooks(body), purpose, name
        self.is_causal = self.shares_prefixes = is_causal(body)
        self._call: Callable[..., Any] = model
        self.pools_last = purpose == "classes" and self.is_causal and not model.config.is_encoder_decoder
        self._takes_columns = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._required_types: set[str] = set()

    def routes(self, has_media: bool) -> list[Route]:
        """Lists the routes that differ for this model, fastest first."""
        applies = {
            Route.SHARED: self.shares_prefixes and not has_media,
            Route.NARROWED: self.pools_last or self.purpose in ("masked_tokens", "next_tokens"),
        }
        return [route for route in Route if applies.get(route, True)]

    @contextmanager
    def calling(self, call: Callable[..., Any]) -> Iterator[None]:
        """Within this, every pass but a trial's goes through `call`, which stands for the model."""
        self._call = call
        try:
            yield
        finally:
            self._call = self.model

    def run(self, rows: Rows, route: Route, is_trial: bool = False) -> Outputs:
        """In a trial, a classifier also gives its body's states at `rows.positions`, since a few scores show little."""
        if route == Route.ALONE:
            return self._alone(rows, is_trial)
        shortcut = None if route == Route.PADDED else self._shortcut(rows, route, is_trial)
        if not (is_trial and self.purpose == "classes" and rows.positions is not None):
            return self._run(rows, shortcut, is_trial)
        unmarked, positions = replace(rows, positions=None), rows.positions
        if shortcut:
            states, reshape = [], self._reshape(unmarked)

            def kept(hidden: torch.Tensor, layout: Layout) -> torch.Tensor:
                states.append(layout.unpack(hidden))
                return reshape(hidden, layout)

            outputs = self._run(unmarked, shortcut._replace(reshape=kept), is_trial)
        else:
            with self.hooks.watching() as states:
                outputs = self._run(unmarked, None, is_trial)
        if not states or states[-1].shape[:2] != positions.shape:  # Its body may pool, or pad further.
            return outputs
        return outputs._replace(tokens=Padding(rows.mask, rows.device).select(states[-1], positions))

    def _run(self, rows: Rows, shortcut: Shortcut | None, is_trial: bool) -> Outputs:
        if shortcut is None:
            self.hooks.as_written()
            return self._called(rows, is_trial)
        with self.hooks.taking(shortcut):
            outputs = self._forward(rows.arguments, is_trial)
        if outputs.tokens is None or rows.positions is None:
            return outputs
        return outputs._replace(tokens=outputs.tokens.squeeze(0))

    def _forward(self, arguments: Mapping[str, torch.Tensor], is_trial: bool) -> Outputs:
        """Some vision-language models insist on token types in training. For text, their processors give zeros."""
        zeros = {name: torch.zeros_like(arguments["input_ids"]) for name in self._required_types}
        try:
            return _read((self.model if is_trial else self._call)(**{**zeros, **arguments}), self.purpose)
        except ValueError as error:
            required = _REQUIRED_TYPES.search(str(error))
            if not required or required[1] in {*zeros, *arguments}:
                raise
            self._required_types.add(required[1])
        return self._forward(arguments, is_trial)

    def audit(self, row: Rows) -> None:
        """Raises Unpackable if the model's own attention masks say more of this row than packing would."""
        with self.hooks.auditing():
            self._called(row, is_trial=True)

    def _shortcut(self, rows: Rows, route: Route, is_trial: bool) -> Shortcut:
        if route == Route.NARROWED:
            return Shortcut(Padding(rows.mask, rows.device), self._reshape(rows))
        packing, prefixes, wanted = Packing(rows.mask, rows.device), None, None
        if route == Route.SHARED and rows.arguments.keys() == {"input_ids", "attention_mask"}:
            prefixes = SharedPrefixes.find(rows.ids.numpy(), packing, only_if_it_pays=not is_trial)
        if self.hooks.narrowing and (rows.positions is not None or self.purpose == "classes"):
            chosen = np.zeros(0, np.int64) if rows.positions is None else np.flatnonzero(rows.positions[packing.mask])
            wanted = packing.tensor(np.union1d(chosen, packing.starts))
        return Shortcut(packing, self._reshape(rows), prefixes, wanted)

    def _reshape(self, rows: Rows) -> Reshape:
        positions, length = rows.positions, rows.mask.shape[1]
        if positions is not None:
            return lambda hidden, layout: layout.select(hidden, positions)[None]
        if self.pools_last:  # Whichever position the head takes for the last, it finds the last real token there.
            return lambda hidden, layout: layout.last(hidden)[:, None].expand(-1, length, -1)
        return lambda hidden, layout: layout.unpack(hidden)

    def _called(self, rows: Rows, is_trial: bool) -> Outputs:
        """A trial spares memory by asking transformers for the scores of the compared columns only."""
        positions, options = rows.positions, {}
        columns = np.flatnonzero(positions.any(0)) if positions is not None else None
        if is_trial and self._takes_columns and columns is not None:
            options["logits_to_keep"] = to_device(torch.from_numpy(columns), rows.device)
        with self._with_last_token_by_mask(rows) as arguments:
            outputs = self._forward({**arguments, **options}, is_trial)
        if outputs.tokens is None:
            return outputs
        count, length = outputs.tokens.shape[1], rows.mask.shape[1]
        if options and positions is not None and columns is not None and count == len(columns):
            positions = positions[:, columns]
        elif count != length:
            message = f"{self.name} gives {count} outputs for a row of {length} tokens, where one for each is needed."
            raise SennitError("model-unfit", message, "choose another model.")
        if positions is None:
            return outputs
        return outputs._replace(tokens=Padding(rows.mask, rows.device).select(outputs.tokens, positions))

    @contextmanager
    def _with_last_token_by_mask(self, rows: Rows) -> Iterator[Mapping[str, torch.Tensor]]:
        """A decoder's classifier skips pad ids at a row's end. Where they are text, another id pads for this call."""
        config = self.model.config.get_text_config() if self.pools_last else None
        last_ids = (
            set(Padding(rows.mask, rows.ids.device).last(rows.ids[..., None])[:, 0].tolist()) if config else set()
        )
        if config is None or config.pad_token_id not in last_ids:
            yield rows.arguments
            return
        pad_id, spare_id = config.pad_token_id, min(set(range(len(last_ids) + 1)) - last_ids)
        ids = rows.arguments["input_ids"].masked_fill(rows.arguments["attention_mask"] == 0, spare_id)
        config.pad_token_id = spare_id
        try:
            yield {**rows.arguments, "input_ids": ids}
        finally:
            config.pad_token_id = pad_id

    def _alone(self, rows: Rows, is_trial: bool) -> Outputs:
        parts = [self.run(rows.alone(row), Route.PADDED, is_trial) for row in range(len(rows))]
        if rows.positions is not None or parts[0].tokens is None:
            return concatenated(parts)
        flat = concatenated([part._replace(tokens=part.tokens[0]) for part in parts if part.tokens is not None])
        assert flat.tokens is not None
        return flat._replace(tokens=Packing(rows.mask, rows.device).unpack(flat.tokens[None]))
