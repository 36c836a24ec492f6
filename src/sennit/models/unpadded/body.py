"""Runs the body of a transformers model on unpadded tokens, after proving on that model that samples stay apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from sennit.errors import first_line, note
from sennit.models.unpadded.attention import attend
from sennit.models.unpadded.packing import Layout, Packing, layout
from sennit.models.unpadded.shortcuts import SharedPrefixes, narrow_last_layer, widened

ATTENTION = "sennit"
Reshape = Callable[[torch.Tensor, Layout], torch.Tensor]

_WINDOW_KEYS = ("sliding_window", "local_attention", "attention_chunk_size", "attention_window", "window_size")
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")
_PROBE_LENGTHS = (3, 7, 5)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    packing: Layout | None = None,
    prefixes: SharedPrefixes | None = None,
    **more: Any,
) -> tuple[torch.Tensor, None]:
    if packing is None or any(more.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("its attention is of a kind that cannot be given the samples' lengths")
    causal = getattr(module, "is_causal", False) if more.get("is_causal") is None else more["is_causal"]
    if prefixes:
        query, key, value = (prefixes.restore(heads.transpose(1, 2)).transpose(1, 2) for heads in (query, key, value))
    output = attend(query, key, value, packing, scale=scaling, causal=causal, rate=dropout)
    return prefixes.drop(output) if prefixes else output, None


def use_packed_attention(config: Any) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(ATTENTION, _attention)
    config._attn_implementation = ATTENTION


def is_causal(model: nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in model.modules())


def position_offset(body: Any) -> int:
    """RoBERTa and its kin count positions from after their pad id."""
    padding = getattr(getattr(body, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


class _Call(NamedTuple):
    packing: Layout
    reshape: Reshape
    prefixes: SharedPrefixes | None
    wanted: torch.Tensor | None


class PackedBody:
    """Hooks around a model's body. They leave its heads, and whatever wraps it, as transformers wrote them."""

    def __init__(self, body: Any, name: str, max_length: int | None, whole: Any = None) -> None:
        """`whole` is the model to try it through, where the body is only its language part."""
        self.body, self.packed = body, False
        self.why_padded: str | None = None
        """What stood in the way, once packing has been tried."""
        self._name, self._max_length, self._whole = name, max_length, body if whole is None else whole
        self._usual_attention = body.config._attn_implementation
        self._call: _Call | None = None
        self._narrows, self._shares_prefixes = narrow_last_layer(body), False
        body.register_forward_pre_hook(self._before, with_kwargs=True)
        body.register_forward_hook(self._after)

    @contextmanager
    def running(
        self,
        mask: torch.Tensor,
        device: torch.device,
        reshape: Reshape | None = None,
        ids: torch.Tensor | None = None,
        wanted: np.ndarray | None = None,
    ) -> Iterator[None]:
        """Within this, the body takes padded input. It gives padded output, or what `reshape` makes of it.

        It can save work given `ids` on the host, if they are its whole input, and given `wanted`: where a head reads
        a BERT's output, beside each first token.
        """
        packing, prefixes, places = layout(mask, device, self.packed), None, None
        if isinstance(packing, Packing) and self._shares_prefixes and ids is not None:
            prefixes = SharedPrefixes.find(ids.numpy(), packing)
        if isinstance(packing, Packing) and self._narrows and wanted is not None:
            places = packing.tensor(np.union1d(np.flatnonzero(wanted[packing.mask]), packing.starts))
        self._call = _Call(packing, reshape or (lambda hidden, packing: packing.unpack(hidden)), prefixes, places)
        try:
            with self.as_written() if self.packed and not isinstance(packing, Packing) else nullcontext():
                yield
        finally:
            self._call = None

    @contextmanager
    def as_written(self) -> Iterator[None]:
        """For generation and tracing, which need the model's own attention."""
        was_packed = self.packed
        self.set_packed(False)
        try:
            yield
        finally:
            self.set_packed(was_packed)

    def set_packed(self, packed: bool) -> None:
        self.packed = packed
        if packed:
            use_packed_attention(self.body.config)
        else:
            self.body.config._attn_implementation = self._usual_attention

    def _before(self, body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._call is None or not isinstance(packing := self._call.packing, Packing):
            return None
        prefixes, wanted = self._call.prefixes, self._call.wanted
        kwargs = dict(zip(("input_ids",), args, strict=False)) | kwargs
        mask = kwargs.get("attention_mask")
        if len(args) > 1 or not (mask is None or getattr(mask, "ndim", 0) == 2):
            raise NotImplementedError("it builds attention masks of its own")
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = packing.positions() + position_offset(body)
        if kwargs["position_ids"].shape != packing.mask.shape:
            raise NotImplementedError("its positions have several dimensions")
        for name in ("input_ids", "inputs_embeds", "token_type_ids", "position_ids"):
            if kwargs.get(name) is not None:
                kwargs[name] = prefixes.drop(packing.pack(kwargs[name])) if prefixes else packing.pack(kwargs[name])
        extra = {"packing": packing, "prefixes": prefixes, "wanted": wanted}
        return (), kwargs | {"attention_mask": None} | {
            name: value for name, value in extra.items() if value is not None
        }

    def _after(self, body: nn.Module, args: Any, output: Any) -> Any:
        if self._call is not None:
            packing, reshape, prefixes, wanted = self._call
            hidden = prefixes.restore(output.last_hidden_state) if prefixes else output.last_hidden_state
            hidden = widened(hidden, wanted, packing) if wanted is not None and isinstance(packing, Packing) else hidden
            if self.packed and getattr(output, "pooler_output", None) is not None:
                output.pooler_output = body.pooler(packing.first(hidden)[:, None])  # type: ignore[operator]
            output.last_hidden_state = reshape(hidden, packing)
        return output

    def pack_if_safe(self) -> None:
        self._shares_prefixes = is_causal(self.body)
        reason = self._obstacle(self._max_length or 0, self._whole)
        if reason and self._shares_prefixes:
            self._shares_prefixes = False
            reason = self._obstacle(self._max_length or 0, self._whole)
        self.set_packed(reason is None)
        if reason:
            self.why_padded = f"{self._name} runs padded, since {reason}"
            note("runs-padded", f"{self.why_padded}. The results are the same, only slower.")

    def _obstacle(self, max_length: int, model: Any) -> str | None:
        windows = [getattr(self.body.config, key, None) for key in _WINDOW_KEYS]
        if any(isinstance(window, int) and 0 < window < max_length for window in windows):
            return "it attends within a window that is shorter than max_length"
        table = self.body.get_input_embeddings().weight
        mask = torch.arange(max(_PROBE_LENGTHS)) < torch.tensor(_PROBE_LENGTHS)[:, None]
        ids = (5 + 7 * torch.arange(mask.numel()).view(mask.shape)) % min(len(table), 1000)
        ids[ids == (getattr(self.body.config, "pad_token_id", None) or 0)] = len(table) // 2
        other = torch.stack([ids[0].flip(0), ids[1], ids[2].flip(0)])
        ids[0] = ids[1]  # The first sample is then the beginning of the second.

        def middle(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            with self.running(mask, table.device, ids=ids):
                output = model(input_ids=ids.to(table.device), attention_mask=mask.long().to(table.device))
            return output.last_hidden_state[len(ids) // 2].float()

        was_training = model.training
        try:
            with torch.no_grad():
                model.eval()
                self.set_packed(False)
                alone = middle(ids[1:2], mask[1:2])
                self.set_packed(True)
                packed, beside_others = middle(ids, mask), middle(other, mask)
        except Exception as error:  # An architecture may object to packed input in any way.
            return first_line(error) if isinstance(error, NotImplementedError) else "it does not take packed input"
        finally:
            model.train(was_training)
        tolerance = (1e-4 if table.dtype == torch.float32 else 0.08) * alone.norm()
        if (packed - beside_others).norm() > tolerance / 10:
            return "packed samples would see each other"
        return "packing would change its output" if (packed - alone).norm() > tolerance else None
