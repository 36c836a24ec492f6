"""Opens pretrained parts from a hub or a folder, says what was loaded, and remembers how to build them again."""

import json
import re
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sennit.errors import SennitError, first_line, listing, log, note, plural, quote
from sennit.models.pretrained import quantizing
from sennit.models.pretrained.hub import model_missing, quietly, read_json, timm_name
from sennit.tying import has_own_head, untie

_WRAPPERS = r"^(?:(?:module|_orig_mod|_forward_module|base_model\.model)\.)+"
_OPTIONAL = re.compile(r"(^|\.)(pooler|mask_token|num_batches_tracked)(\.|$)")
_DROPOUT_KEY, _DEPTH_KEY = re.compile("dropout|pdrop"), re.compile("drop_path|layerdrop")
_DUAL = ("text_config", "vision_config")


class Pretrained:
    """Loads pretrained models so that they are saved with the run.

    With `saved`, parts are built from the configs in a model folder, and nothing is downloaded.
    """

    def __init__(self, saved: Path | None = None, dropout: float | None = None, trains_new: bool = True) -> None:
        self.trains_new = trains_new
        """Whether frozen parts train what their checkpoints lack. It is false for runs of the first release alone."""
        self.lacking: dict[str, list[str]] = {}
        """By checkpoint, the weights that it does not hold, which start from random values."""
        self._dropout = dropout
        self._saved: dict[str, Any] | None = json.loads((saved / "parts.json").read_text()) if saved else None
        self._parts: dict[str, Any] = {}
        self._weights: dict[int, nn.Parameter] = {}
        self._shared: dict[tuple[str, bool], Any] = {}

    @property
    def is_saved(self) -> bool:
        return self._saved is not None

    def holds(self, parameter: torch.Tensor) -> bool:
        """Whether a weight came from a checkpoint."""
        return id(parameter) in self._weights

    def adopt(self, parameters: Iterable[nn.Parameter]) -> None:
        self._weights |= {id(parameter): parameter for parameter in parameters}

    def forget(self) -> None:
        """Let go of the weights, so that those that the model dropped or replaced are freed."""
        self._weights, self._shared = {}, {}

    def save(self, folder: Path) -> None:
        parts = {
            key: part if isinstance(part, dict) else json.loads(part.to_json_string(use_diff=False))
            for key, part in self._parts.items()
        }
        (folder / "parts.json").write_text(json.dumps(parts, indent=1, default=str))

    def as_first_built(self, key: str, value: Any) -> Any:
        """A JSON value that was worked out from the original checkpoint, which a saved model no longer has."""
        self._parts[key] = {"value": value} if self._saved is None else self._saved[key]
        return self._parts[key]["value"]

    def record(self, key: str, value: Any) -> None:
        """Keeps a JSON value for those who read the saved weights without building the model."""
        self._parts[key] = {"value": value}

    def frozen_dtype(self, config: Any, compute_dtype: torch.dtype) -> torch.dtype:
        """Chooses what a model's weights are held in under LoRA. A run of the first release never rounded them."""
        return compute_dtype if self.trains_new or config.dtype == compute_dtype else torch.float32

    def dtype_in_training(self, part: str) -> torch.dtype:
        """Gives what a saved part's frozen weights were held in while it was trained."""
        assert self._saved is not None
        return getattr(torch, self._saved[part].get("dtype") or "float32")

    def is_timm(self, name: str, part: str) -> bool:
        return "architecture" in self._saved.get(part, {}) if self._saved is not None else bool(timm_name(name))

    def config(self, name: str, part: str) -> Any:
        from transformers import AutoConfig

        if self._saved is not None:
            stored = dict(self._saved[part])
            return AutoConfig.for_model(stored.pop("model_type"), **stored)
        read_json(name, "config.json")
        try:
            with quietly():
                config = AutoConfig.from_pretrained(name, trust_remote_code=False, local_files_only=True)
        except (OSError, ValueError) as error:
            raise model_missing(name, error) from error
        for part_config in _with_parts(config) if self._dropout is not None else ():
            for key, value in vars(part_config).items():
                # Dropping whole layers is switched on by nobody but the model's authors.
                if type(value) in (int, float) and (_DROPOUT_KEY.search(key) or (value and _DEPTH_KEY.search(key))):
                    setattr(part_config, key, self._dropout or type(value)())  # A config may insist on its int.
        return config

    def transformers(
        self,
        name: str,
        part: str,
        auto: str = "AutoModel",
        config: Any = None,
        weights: bool = True,
        dtype: torch.dtype | None = None,
        *,
        quantize: bool = False,
        use_kernels: bool = False,
    ) -> Any:
        """Loads a transformers model.

        `part` names it within the model. It is in fp32 unless `dtype` is given, whatever the checkpoint holds.
        """
        import transformers
        from transformers.initialization import no_init_weights

        config = config or self.config(name, part)
        quantizing.require_readable(config, name, quantize)
        is_dual = auto == "AutoModel" and all(hasattr(config, key) for key in _DUAL)
        model = self._shared.get((name, weights)) if is_dual else None
        if model is None:
            builder, dtype = getattr(transformers, auto), dtype or torch.float32
            try:
                with quietly():
                    if quantize:
                        model = self._quantized(builder, name, config, dtype, weights, use_kernels)
                    elif weights and not self.is_saved:
                        model = self._with_weights(builder, name, config, dtype, use_kernels=use_kernels)
                    else:
                        with no_init_weights() if self.is_saved else nullcontext():
                            model = builder.from_config(config, dtype=dtype)
                        model.tie_weights()
            except ValueError as error:
                message = f"{quote(name, 300)} cannot be built as {auto}: {first_line(error)[:200]}."
                raise SennitError("model-unfit", message, "choose a model that suits the task.") from error
        if auto != "AutoModel" and getattr(config, "tie_word_embeddings", False):
            self._keep_own_head(model, f"own head of {part}")
        if is_dual:
            self._shared[name, weights] = model
        self._parts[part] = model.config
        return model

    def _keep_own_head(self, model: Any, key: str) -> None:
        if self._saved is not None and key in self._saved:
            untie(model.get_output_embeddings())
        if has_own_head(model):
            self.record(key, True)

    def _quantized(
        self, builder: Any, name: str, config: Any, dtype: torch.dtype, weights: bool, use_kernels: bool
    ) -> Any:
        """Quantises each tensor as it is read, so that the whole model is never in memory at its full size."""
        from transformers import BitsAndBytesConfig

        model = quantizing.without_weights(builder, config, dtype)
        if self._saved is not None:
            quantizing.make_room(model, list(self._saved[quantizing.RECORD]["value"]))
        elif not weights:
            quantizing.make_room(model, quantizing.choose_layers(model, name))
        else:
            options = quantizing.loading_options(model, quantizing.choose_layers(model, name))
            asked = None if getattr(config, "quantization_config", None) else BitsAndBytesConfig(**options)
            more = {"quantization_config": asked, "device_map": {"": "cpu"}}
            model = self._with_weights(builder, name, config, dtype, use_kernels=use_kernels, **more)
            quantizing.take_over(model)
        layers = quantizing.quantized_layers(model)
        self.adopt(weight for layer in layers.values() for weight in layer.parameters())
        self.record(quantizing.RECORD, {key: layer.is_transposed for key, layer in layers.items()})
        return model

    def _with_weights(self, builder: Any, name: str, config: Any, dtype: torch.dtype, **stated: Any) -> Any:
        def load(**more: Any) -> tuple[Any, list[str], list[str], list[str]]:
            options = {"config": config, "dtype": dtype, "ignore_mismatched_sizes": True, "trust_remote_code": False}
            try:
                model, info = builder.from_pretrained(name, output_loading_info=True, **options, **stated, **more)
            except ValueError:
                raise
            except Exception as error:  # The hub, the disk and each weights format fail in their own ways.
                raise model_missing(name, error) from error
            new = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
            body = "" if model.base_model is model else f"{model.base_model_prefix}."
            lacking = [key for key in new if key.startswith(body) and not _OPTIONAL.search(key)]
            return model, new, sorted(info["unexpected_keys"]), lacking

        model, new, unused, lacking = load()
        if lacking and any(re.match(_WRAPPERS, key) for key in unused):
            model, new, unused, lacking = load(key_mapping={_WRAPPERS: ""})
            note("weights-renamed", f"the weights of {name} were saved from inside a wrapper, whose prefix is dropped.")
        if lacking:
            others = f" It holds {listing(unused, 2)} instead." if unused else ""
            message = f"{quote(name, 300)} lacks {listing(lacking, 3)}, so the model would start from random weights."
            raise SennitError("weights-missing", message + others, "check that its config.json is that of its weights.")
        self.adopt(parameter for key, parameter in model.named_parameters() if key not in new)
        self.lacking[name] = new
        report_loading(name, sum(".weight." not in key for key in model.state_dict()) - len(new), new, unused)
        return model

    def timm(self, name: str, part: str, size: tuple[int, int] | None, weights: bool = True) -> Any:
        import timm

        stored = self._saved[part] if self._saved is not None else None
        source: Any = stored["architecture"] if stored else timm_name(name)
        options = {"pretrained": weights and not stored, "num_classes": 0, **(stored["arguments"] if stored else {})}
        try:
            try:
                model = timm.create_model(source, **options, img_size=size)
            except TypeError:  # Only transformers need to know the size.
                model = timm.create_model(source, **options)
        except Exception as error:
            raise model_missing(name, error) from error
        if options["pretrained"]:
            self.adopt(model.parameters())
            report_loading(name, len(model.state_dict()), [], [])
        listed = stored or (":" in source and read_json(source.partition(":")[2], "config.json")) or {}
        arguments = listed.get("arguments", listed.get("model_args", {}))
        self._parts[part] = {"architecture": listed.get("architecture", source), "arguments": arguments}
        return model


def _with_parts(config: Any) -> list[Any]:
    parts = (getattr(config, key, None) for key in config.sub_configs)
    return [config, *(part for part in parts if part is not None)]


def has_dropout_setting(config: Any) -> bool:
    return any(_DROPOUT_KEY.search(key) for part in _with_parts(config) for key in vars(part))


def report_loading(name: str, loaded: int, new: list[str], unused: list[str]) -> None:
    def modules(keys: list[str]) -> str:
        return listing(dict.fromkeys(".".join(key.split(".")[:-1][:3]) or key for key in keys), 4)

    rest = "".join(f"; {title}: {modules(keys)}" for title, keys in (("new", new), ("unused", unused)) if keys)
    log.info("Loaded %s from %s%s.", plural(loaded, "tensor"), name, rest)
