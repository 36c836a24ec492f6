"""All that sennit attaches to a transformers model: two kinds of attention, and hooks around the body.

The attention goes through transformers' AttentionInterface. It raises Unpackable rather than drop what it is given.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from sennit.models.unpadded.attention import attend
from sennit.models.unpadded.packing import Layout, Packing
from sennit.models.unpadded.shortcuts import Narrowing, SharedPrefixes, widened

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput

_PACKED, _AUDITED = "sennit", "sennit_audited"
_UNREAD = frozenset({"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "wanted"})
"""Tensors that layers hand down to their attention, which does not read them."""

Reshape = Callable[[torch.Tensor, Layout], torch.Tensor]


class Unpackable(Exception):
    """The model does something that packed rows would lose. The message completes "it runs padded, since"."""


def _is_causal_call(module: nn.Module, options: Mapping[str, Any]) -> bool:
    return bool(getattr(module, "is_causal", False) if options.get("is_causal") is None else options["is_causal"])


def _packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    packing: Layout | None = None,
    prefixes: SharedPrefixes | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if packing is None:
        raise Unpackable("its attention cannot be given the rows' lengths")
    if attention_mask is not None:
        raise Unpackable("it builds attention masks of its own")
    if sliding_window and isinstance(packing, Packing) and sliding_window < packing.lengths.max():
        raise Unpackable(f"it attends within a window of {sliding_window:,} tokens")
    for name, option in options.items():
        if name not in _UNREAD and (isinstance(option, torch.Tensor) or type(option) in (int, float)):
            raise Unpackable(f"its attention takes `{name}`")
    if prefixes:
        query, key, value = (prefixes.restore(heads.transpose(1, 2)).transpose(1, 2) for heads in (query, key, value))
    output = attend(query, key, value, packing, scale=scaling, causal=_is_causal_call(module, options), rate=dropout)
    return prefixes.drop(output) if prefixes else output, None


def _audited_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Is transformers' SDPA, for a single row whose mask must say nothing that packed attention does not know.

    A window that hides a few far tokens changes the output by less than bf16's rounding, so it is looked for here.
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if attention_mask is not None:
        allowed = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
        expected = allowed.new_ones(query.shape[2], key.shape[2])
        if not (allowed == (expected.tril() if _is_causal_call(module, options) else expected)).all():
            raise Unpackable("its attention follows a pattern of its own, such as a window")
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options | {"softcap": None})


def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_PACKED, _packed_attention)
    AttentionInterface.register(_AUDITED, _audited_attention)
    AttentionMaskInterface.register(_AUDITED, sdpa_mask)


def use_packed_attention(config: "PreTrainedConfig") -> None:
    """After this, the model's layers must be called with `packing`."""
    _register()
    config._attn_implementation = _PACKED


def is_causal(model: nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in model.modules())


def position_offset(body: nn.Module) -> int:
    """RoBERTa and its kin count positions from after their pad id."""
    padding = getattr(getattr(body, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


class Shortcut(NamedTuple):
    """How the body runs one batch."""

    packing: Layout
    reshape: Reshape
    """Makes what the head is given from the body's last states."""
    prefixes: SharedPrefixes | None = None
    wanted: torch.Tensor | None = None
    """The packed tokens that the last layer of a BERT is run on."""


class BodyHooks:
    """Switches a body between running as written and running a shortcut. Its heads stay as they are."""

    def __init__(self, body: "PreTrainedModel") -> None:
        _register()
        self.body, self.narrowing = body, Narrowing.of(body)
        parts = {name: getattr(body.config, name, None) for name in body.config.sub_configs}
        self._usual = {name: part._attn_implementation for name, part in (parts | {"": body.config}).items() if part}
        self._attention: str | None = None

    def as_written(self) -> None:
        self._use(None)

    def _use(self, attention: str | None) -> None:
        """The choice outlasts the call, since activation checkpointing runs layers again in the backward pass."""
        if attention == self._attention:
            return
        self._attention = attention
        self.body.config._attn_implementation = attention or self._usual
        if self.narrowing:
            self.narrowing.switch(attention == _PACKED)

    @contextmanager
    def auditing(self) -> Iterator[None]:
        self._use(_AUDITED)
        try:
            yield
        finally:
            self.as_written()

    @contextmanager
    def watching(self) -> Iterator[list[torch.Tensor]]:
        """Collects the body's last states, and changes nothing."""
        states: list[torch.Tensor] = []

        def collect(body: nn.Module, args: object, output: object) -> None:
            if isinstance(hidden := getattr(output, "last_hidden_state", None), torch.Tensor):
                states.append(hidden)

        with self.body.register_forward_hook(collect):
            yield states

    @contextmanager
    def taking(self, shortcut: Shortcut) -> Iterator[None]:
        """Within this, the body takes padded input, and gives what `shortcut.reshape` makes of its states."""
        is_packed = isinstance(shortcut.packing, Packing)
        self._use(_PACKED if is_packed else None)
        with ExitStack() as hooks:
            hooks.enter_context(self.body.register_forward_hook(partial(self._after, shortcut)))
            if is_packed:
                before = partial(self._before, shortcut)
                hooks.enter_context(self.body.register_forward_pre_hook(before, with_kwargs=True))
            yield

    def _before(
        self, shortcut: Shortcut, body: nn.Module, args: tuple[torch.Tensor, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        packing, _, prefixes, wanted = shortcut
        assert isinstance(packing, Packing)
        kwargs = dict(zip(("input_ids",), args, strict=False)) | kwargs
        mask = kwargs.pop("attention_mask", None)
        is_padding_mask = mask is None or getattr(mask, "ndim", 0) == 2
        # A wrapper may build a mask for each type of layer. For this attention transformers builds none.
        if len(args) > 1 or not (is_padding_mask or (isinstance(mask, dict) and set(mask.values()) == {None})):
            raise Unpackable("it builds attention masks of its own")

        def packed(padded: torch.Tensor) -> torch.Tensor:
            return prefixes.drop(packing.pack(padded)) if prefixes else packing.pack(padded)

        positions = kwargs.pop("position_ids", None)
        if positions is None:
            positions = packing.positions() + position_offset(body)
        for name, value in kwargs.items():
            if isinstance(value, torch.Tensor) and value.shape[:2] == packing.mask.shape:
                kwargs[name] = packed(value)
        if positions.ndim == 3:  # Qwen-VL counts time, height and width: [axes, batch, length].
            positions = packed(positions.permute(1, 2, 0)).permute(2, 0, 1)
        else:
            positions = packed(positions.expand(packing.mask.shape))
        added = {"position_ids": positions, "packing": packing, "prefixes": prefixes, "wanted": wanted}
        return (), kwargs | {"attention_mask": None} | {
            name: value for name, value in added.items() if value is not None
        }

    def _after(self, shortcut: Shortcut, body: nn.Module, args: object, output: "ModelOutput") -> "ModelOutput":
        packing, reshape, prefixes, wanted = shortcut
        hidden = output.last_hidden_state
        if isinstance(packing, Packing):
            hidden = prefixes.restore(hidden) if prefixes else hidden
            hidden = hidden if wanted is None else widened(hidden, wanted, packing)
            if getattr(output, "pooler_output", None) is not None:
                output.pooler_output = body.get_submodule("pooler")(packing.first(hidden)[:, None])
            if hidden.requires_grad:  # Another batch may take another route before this one's backward pass.
                hidden.register_hook(lambda gradient: self._use(_PACKED))
        output.last_hidden_state = reshape(hidden, packing)
        return output
