"""Regions from a DETR-like detector: its surest boxes, each with its backbone's features pooled over the box."""

import threading
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sennit.errors import SennitError
from sennit.models.pretrained.loading import Pretrained, read_json

DEFAULT = "facebook/detr-resnet-50"
_SHORT_SIDE, _LONG_SIDE = 480, 640
_CELLS = 3


class Detector:
    """It runs in fp32, so that an image gives the same regions in training and in prediction, on any machine."""

    def __init__(self, name: str, regions: int, device: torch.device) -> None:
        self.model = Pretrained().transformers(name, "detector", "AutoModelForObjectDetection").eval().to(device)
        stated = read_json(name, "preprocessor_config.json") or {}
        self._mean, self._std = (
            torch.tensor(stated.get(key, usual), device=device).view(3, 1, 1)
            for key, usual in (("image_mean", (0.485, 0.456, 0.406)), ("image_std", (0.229, 0.224, 0.225)))
        )
        self._regions, self._lock = regions, threading.Lock()
        self._maps: list[torch.Tensor] = []
        backbone = getattr(self.model.base_model, "backbone", None)
        if backbone is None:
            raise SennitError("model-unfit", f'"{name}" has no convolutional backbone to pool from.', f"use {DEFAULT}.")
        backbone.register_forward_hook(lambda module, args, output: self._keep(output))

    def _keep(self, output: Any) -> None:
        if isinstance(output, list | tuple):
            for each in output:
                self._keep(each)
        elif isinstance(output, torch.Tensor) and output.ndim == 4 and output.is_floating_point():
            self._maps.append(output)

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple[float, float], np.ndarray]:
        """[height, width, 3] bytes -> features, boxes in pixels, the image's width and height, and classes."""
        from torchvision.ops import box_convert, roi_align

        height, width = pixels.shape[:2]
        scale = min(_SHORT_SIDE / min(height, width), _LONG_SIDE / max(height, width))
        image = torch.tensor(np.ascontiguousarray(pixels), device=self._mean.device).permute(2, 0, 1)[None] / 255
        image = F.interpolate(
            image, (max(32, round(height * scale)), max(32, round(width * scale))), mode="bilinear", antialias=True
        )
        with self._lock:
            self._maps.clear()
            output = self.model(pixel_values=(image - self._mean) / self._std)
            features = max(self._maps, key=lambda each: each.shape[1])
        logits = output.logits[0]
        has_background = logits.shape[1] > len(self.model.config.id2label)
        scores = logits.softmax(1)[:, :-1] if has_background else logits.sigmoid()
        surest = scores.amax(1).argsort(descending=True)[: self._regions]
        boxes = box_convert(output.pred_boxes[0, surest], "cxcywh", "xyxy").clamp(0, 1)
        on_map = boxes * boxes.new_tensor(features.shape[:1:-1] * 2)
        pooled = roi_align(features.contiguous(), [on_map], _CELLS, sampling_ratio=2, aligned=True).mean((2, 3))
        in_pixels, classes = boxes * boxes.new_tensor([width, height] * 2), F.normalize(scores[surest], p=1)
        return pooled.cpu().numpy(), in_pixels.cpu().numpy(), (width, height), classes.cpu().numpy()
