"""A few numbers about a detector's features, by which a trained model can tell those of another detector."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from sennit.config.settings import Settings

_MOST_DIMENSIONS, _FEWEST_DIMENSIONS = 512, 128
_SCALE_MARGIN, _SHARE_MARGIN = 3, 0.25
_CLEAR_AGREEMENT, _CHANCE_AGREEMENT = 0.7, 0.56


class FeatureProfile(Settings):
    """Each range runs from the least to the greatest value among some images."""

    scale: tuple[float, float]
    """The root of the mean square."""
    zeros: tuple[float, float]
    negatives: tuple[float, float]
    pattern: str = ""
    """In hex, which dimensions are larger than most. Empty where the images themselves do not agree on that."""

    @classmethod
    def of(cls, images: Sequence[np.ndarray]) -> Self:
        """Takes each image's features as [regions, width]."""
        measures = np.array(list(map(_measures, images))).round(6)
        scale, zeros, negatives = zip(measures.min(0).tolist(), measures.max(0).tolist(), strict=True)
        return cls(scale=scale, zeros=zeros, negatives=negatives, pattern=_common_pattern(images))

    def difference(self, features: np.ndarray) -> str | None:
        """Says how one image's features are unlike these, if they are."""
        scale, zeros, negatives = _measures(features)
        if not self.scale[0] / _SCALE_MARGIN <= scale <= self.scale[1] * _SCALE_MARGIN:
            return f"their typical size is {scale:.3g}, and was {self.scale[0]:.3g} to {self.scale[1]:.3g}"
        for name, share, (least, most) in (("zero", zeros, self.zeros), ("negative", negatives, self.negatives)):
            if not least - _SHARE_MARGIN <= share <= most + _SHARE_MARGIN:
                return f"{share:.0%} of their values are {name}, and {least:.0%} to {most:.0%} were"
        if self.pattern:
            pattern = _pattern(features)
            known = np.unpackbits(np.frombuffer(bytes.fromhex(self.pattern), np.uint8), count=len(pattern))
            if (pattern == known).mean() < _CHANCE_AGREEMENT:
                return "other dimensions of them are the large ones"
        return None


def _measures(features: np.ndarray) -> tuple[float, float, float]:
    return float(np.sqrt(np.square(features).mean())), float((features == 0).mean()), float((features < 0).mean())


def _pattern(features: np.ndarray) -> np.ndarray:
    means = features[:, :_MOST_DIMENSIONS].mean(0)
    return means > np.median(means)


def _common_pattern(images: Sequence[np.ndarray]) -> str:
    """Takes the pattern from half of the images, and keeps it if the other half have it too."""
    if len(images) < 4 or images[0].shape[1] < _FEWEST_DIMENSIONS:
        return ""
    pattern = _pattern(np.concatenate(images[::2]))
    agreement = np.median([(_pattern(features) == pattern).mean() for features in images[1::2]])
    return np.packbits(pattern).tobytes().hex() if agreement >= _CLEAR_AGREEMENT else ""
