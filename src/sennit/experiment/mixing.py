"""The `mix` section of a config, and the share of each step that it gives to each data set."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from sennit.config.settings import Settings, invalid_at

_USUAL_TEMPERATURE = 2.0


class MixSettings(Settings):
    shorthand = "type"

    type: Literal["size", "ratio", "temperature"] = "size"
    """A set's share of the samples goes by its size, by its `ratio`, or by its size to the power of 1/`temperature`."""
    temperature: Annotated[float, Field(ge=0.1)] = _USUAL_TEMPERATURE
    """1 is by size, and higher values move towards equal shares."""

    @model_validator(mode="after")
    def _temperature_acts(self) -> Self:
        if self.type != "temperature" and self.temperature != _USUAL_TEMPERATURE:
            raise invalid_at(("temperature",), f"has no effect on a mix by {self.type}.", "set mix.type=temperature.")
        return self

    def weights(self, sizes: Mapping[str, int], ratios: Mapping[str, float]) -> dict[str, float] | None:
        """Returns numbers in the proportion of the sets' shares, or None where that is exactly the sizes'."""
        if self.type == "ratio":
            return dict(ratios)
        if self.type == "size" or self.temperature == 1:
            return None
        return {name: size ** (1 / self.temperature) for name, size in sizes.items()}
