"""Images, pairs of images and video frames, through a transformers or timm model or a small CNN."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sennit.batch import Batch
from sennit.errors import SennitError
from sennit.models.encoders.base import Encoder
from sennit.models.pretrained.loading import Pretrained
from sennit.models.pretrained.lora import add_lora
from sennit.models.states import Tokens

_SIZE_TRIED = (224, 224)


def _small_cnn(width: int) -> nn.Module:
    """Uses GroupNorm, since BatchNorm would make a sample's output depend on the micro-batch that it is in."""
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64), (64, width)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False), nn.GroupNorm(4, after), nn.GELU()]
    return nn.Sequential(*layers)


class VisionEncoder(Encoder):
    """Pooled, the images of a pair stand side by side, and the frames of a clip are averaged."""

    body: Any

    def build(self, field: str, pretrained: Pretrained) -> None:
        settings, self.projection = self.settings, None
        self.options: dict[str, bool] = {}
        self._library = settings.name and ("timm" if pretrained.is_timm(settings.name, field) else "transformers")
        if not settings.name:
            self.body, width = _small_cnn(settings.width), settings.width
        elif self._library == "timm":
            self.body = pretrained.timm(settings.name, field, self.input.image_size, settings.pretrained)
            width = self.body.num_features if self.grid or settings.pooling != "auto" else self.body.head_hidden_size
        else:
            width = self._open(settings.name, field, pretrained)
        if settings.lora:
            self.adapted = (add_lora(self.body, settings.lora),)
        self._joins_pictures = self.input.modality == "image" and not self.grid
        width *= 2 if settings.pooling == "both" and not self.grid else 1
        self.width = width * (self.input.count if self._joins_pictures else 1)

    def _open(self, name: str, field: str, pretrained: Pretrained) -> int:
        model = pretrained.transformers(name, field, weights=self.settings.pretrained)
        self.checkpoint, self._is_tower = (model,), hasattr(model, "vision_model")
        self.body = model.vision_model if self._is_tower else model
        accepted = inspect.signature(self.body.forward).parameters
        if "pixel_values" not in accepted or "input_ids" in accepted:
            fix = "name an image model, such as facebook/dinov2-small, or use `model.type: hf`."
            raise SennitError("model-unfit", f'model.encoders.{field} is "{name}", which is no image encoder.', fix)
        config, size = self.body.config, self.input.image_size
        if "interpolate_pos_encoding" in accepted and size != (getattr(config, "image_size", None),) * 2:
            self.options = {"interpolate_pos_encoding": True}
        self._own_pooling = self._is_tower or config.model_type.startswith(("siglip", "clip", "convnext"))
        pools_otherwise = bool(self.grid) or self.settings.pooling != "auto"
        for key, parameter in self.body.named_parameters():
            is_pooler = key.startswith(("pooler.", "head.", "post_layernorm.") if self._is_tower else "pooler.")
            is_unused = is_pooler and (pools_otherwise or not self._own_pooling)
            parameter.requires_grad_(not is_unused and "mask_token" not in key)
        self.projection = None if pools_otherwise else getattr(model, "visual_projection", None)
        if self.projection:
            return self.projection.out_features
        return getattr(config, "hidden_size", None) or config.hidden_sizes[-1]

    def settings_read(self) -> set[str]:
        return {"frozen", "lora" if self.settings.name else "width"} | (
            {"grid", "grid_pooling"} if self.grid else set()
        )

    @torch.no_grad()
    def poolings(self) -> list[str]:
        """Only its output shows whether a model has a class token."""
        was_training, size = self.body.training, self.input.image_size or _SIZE_TRIED
        self.body.eval()
        hidden, _ = self._hidden(torch.zeros(1, 3, *size))
        self.body.train(was_training)
        has_class_token = hidden.ndim == 3 and hidden.shape[1] > self._as_map(hidden, *size)[0, 0].numel()
        return ["auto", "mean", "cls", "both"] if has_class_token else ["auto", "mean"]

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """Returns what its transformers model is called with."""
        return {"pixel_values": batch[self.input.keys[0]], **self.options}

    def encode(self, batch: Batch) -> torch.Tensor | Tokens:
        pixels = batch[self.input.keys[0]]
        pooled, features = self._run_distinct(pixels.flatten(0, -4))
        if not self.grid:
            pooled = self.projection(pooled) if self.projection else pooled
            by_sample = pooled.reshape(pixels.shape[0], -1, pooled.shape[-1])
            return by_sample.flatten(1) if self._joins_pictures else by_sample.mean(1)
        reduce = torch.amax if self.settings.grid_pooling == "max" else torch.mean
        cells = _pooled_to_grid(features.float(), self._cells, reduce).flatten(2).transpose(1, 2)
        values = cells.reshape(pixels.shape[0], -1, cells.shape[-1])
        return Tokens(values, torch.ones(values.shape[:2], dtype=torch.bool))

    def _run_distinct(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """In evaluation, the rows of one image's captions or questions follow each other, and it is run once."""
        if self.training or torch.is_grad_enabled() or torch.compiler.is_exporting():
            return self._run(pixels)
        is_new = F.pad((pixels[1:] != pixels[:-1]).flatten(1).any(1), (1, 0), value=True)
        pooled, features = self._run(pixels[is_new])  # The one wait for the device, however many pictures there are.
        sources = is_new.cumsum(0) - 1
        return pooled[sources], features[sources]

    def _hidden(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the last layer's tokens or map, and the model's own pooling of them if it has one."""
        own_pooled = None
        if self._library == "timm":
            hidden = self.body.forward_features(pixels)
            own_pooled = None if self.grid else self.body.forward_head(hidden, pre_logits=True)
            if hidden.ndim == 4 and hidden.shape[1] != self.body.num_features:
                hidden = hidden.permute(0, 3, 1, 2)
        elif self._library:
            output = self.body(pixel_values=pixels, **self.options)
            hidden, own_pooled = output.last_hidden_state, output.pooler_output if self._own_pooling else None
        else:
            hidden = self.body(pixels)
        return hidden, own_pooled

    def _run(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the pooled vectors, [pictures, width], and the maps, [pictures, width, down, across]."""
        pooling = self.settings.pooling
        hidden, own_pooled = self._hidden(pixels)
        features = hidden if hidden.ndim == 4 else self._as_map(hidden, *pixels.shape[-2:])
        if pooling == "auto" and own_pooled is not None:
            return own_pooled.flatten(1), features
        has_class_token = hidden.ndim == 3 and hidden.shape[1] > features.shape[2] * features.shape[3]
        mean = features.mean((2, 3))
        first = hidden[:, 0] if has_class_token else mean
        return torch.cat([first, mean], 1) if pooling == "both" else mean if pooling == "mean" else first, features

    def _as_map(self, hidden: torch.Tensor, height: int, width: int) -> torch.Tensor:
        """The patches are the last tokens, after any class and register tokens."""
        count = hidden.shape[1]
        patch = next(side for side in range(1, max(height, width) + 1) if (height // side) * (width // side) <= count)
        stated = getattr(getattr(self.body, "config", None), "patch_size", None)
        patch = stated if isinstance(stated, int) and stated >= patch else patch
        down, across = max(1, height // patch), max(1, width // patch)
        return hidden[:, count - down * across :].transpose(1, 2).unflatten(2, (down, across))

    @property
    def _cells(self) -> tuple[int, int]:
        """Gives the grid's size, down and across."""
        assert self.grid
        return (self.grid, self.grid) if isinstance(self.grid, int) else self.grid

    def placed(self, tokens: Tokens) -> Tokens:
        (rows, count), (down, across) = tokens.mask.shape, self._cells
        at = torch.arange(count, device=tokens.values.device)
        left, top = at % across, at // across % down
        boxes = torch.stack([left / across, top / down, (left + 1) / across, (top + 1) / down], 1)
        return tokens._replace(boxes=boxes.expand(rows, -1, -1), pictures=(at // (down * across)).expand(rows, -1))


def _pooled_to_grid(
    features: torch.Tensor, grid: tuple[int, int], reduce: Callable[[torch.Tensor, int], torch.Tensor]
) -> torch.Tensor:
    """Equals torch's adaptive pooling, which MPS refuses where the grid does not divide the map."""
    for axis, cells in enumerate(grid, 2):
        size = features.shape[axis]
        spans = [(cell * size // cells, -(-(cell + 1) * size // cells)) for cell in range(cells)]
        pooled = [reduce(features.narrow(axis, start, end - start), axis) for start, end in spans]
        features = torch.stack(pooled, axis)
    return features
