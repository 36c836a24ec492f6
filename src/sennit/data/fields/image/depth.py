"""From pictures of more than 8 bits to bytes.

A 16-bit file does not say whether it holds 10, 12, 14 or 16 bits. Scaling each picture by its own brightest value would
make equal values unequal, so one range serves all, and a picture that it does not fit is named.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sennit.errors import BadSample, Finding

Range = tuple[float, float]
Report = Callable[[Finding], None]

_BLACK, DIM = 1 / 16, 1 / 4
"""Shares of the range. 12-bit data stays under the first, and 14-bit data under the second."""
_OVERSHOOT = 0.05
"""The share by which resampling may have left values outside the range."""


@dataclass(frozen=True)
class Depth:
    value_range: Range | None
    report: Report
    """Told of a picture that is usable, but probably has fewer bits than its file."""

    def to_bytes(self, values: np.ndarray, name: str, bits: int = 16) -> np.ndarray:
        least, peak = float(values.min()), float(values.max())
        if not np.isfinite([least, peak]).all():
            raise BadSample("image-range", f"{name} has values that are NaN or infinite.", "replace them with numbers.")
        if self.value_range:
            low, high = self.value_range
        else:
            low, high = 0, (2**bits - 1 if values.dtype.kind != "f" else 1 if peak <= 1 + _OVERSHOOT else 255)
            self._check(least, peak, high, name)
        return ((values.astype(np.float32).clip(low, high) - low) * (255 / (high - low)) + 0.5).astype(np.uint8)

    def _check(self, least: float, peak: float, white: float, name: str) -> None:
        """Refuses values that make no picture when 0 is black."""
        found = f"{name} has values from {least:g} to {peak:g}, and with {white:g} as white"
        fix = "set the image field's `value_range` to the values of black and white in all your pictures"
        if least >= 0:
            fix += f", such as [0, {2 ** max(1, (int(peak).bit_length() + 1) // 2 * 2) - 1}]"
        if (
            least < -_OVERSHOOT * white
            or peak > (1 + _OVERSHOOT) * white
            or (least < 0 and peak < DIM * white and white > 255)
        ):
            raise BadSample("image-range", f"{found} and 0 as black, it does not fit.", f"{fix}.")
        fix += f", or to [0, {white:g}] if it is meant to be dark."
        if 0 < peak < _BLACK * white:
            raise BadSample("image-range", f"{found}, it comes out black.", fix)
        if 0 < peak < DIM * white:
            self.report(Finding("image-dim", "warning", f"{found}, it comes out dim. Others may too.", fix))
