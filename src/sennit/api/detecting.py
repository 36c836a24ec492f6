"""Region features of raw images, for a model that was trained on a detector's."""

from contextlib import AbstractContextManager

import numpy as np
import torch

from sennit.data.fields.regions.field import RegionsField
from sennit.data.fields.regions.region_files import Regions
from sennit.models.pretrained.detector import Detector


class LazyDetector:
    """Loads the field's detector at the first image, since rows that bring their features need none."""

    def __init__(self, field: RegionsField, device: torch.device, running: AbstractContextManager[object]) -> None:
        self._settings, self._device, self._running = field.settings.detector or {}, device, running
        self._detector: Detector | None = None

    def __call__(self, pixels: np.ndarray) -> Regions:
        with self._running:
            if self._detector is None:
                self._detector = Detector(**self._settings, device=self._device)
            return Regions(*self._detector(pixels))
