"""What all routes share: the model, its queue and the limits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sennit.api.prediction import Predictor
from sennit.serving.batcher import Batcher
from sennit.serving.limits import Limits

if TYPE_CHECKING:
    from sennit.api.catalogue import Catalogue


@dataclass(frozen=True)
class Service:
    name: str
    predictors: dict[str | None, Predictor]
    """By the name of its set, or under None for a model with one task."""
    whole: Predictor
    """The model as it was loaded, which explains a missing or wrong name of a set."""
    batcher: Batcher
    limits: Limits
    folder: str | None = None
    """Where the files that rows name are."""
    catalogue: "Catalogue | None" = None
