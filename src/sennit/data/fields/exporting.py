"""What the exporter asks of a field: to be written as an export's preprocessing, and to be tried through it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import tokenizers
import torch

from sennit.data.fields.base import Field
from sennit.data.sample import Sample

EXAMPLE_ROWS = 3


@dataclass(frozen=True)
class ExportTarget:
    """Says where a field's preprocessing files go, and what the model takes from them."""

    folder: Path
    keys: tuple[str, ...]
    """The field's arrays that the model was given in training, without their prefix."""
    takes_clips: bool
    """Whether the model takes a clip whole, and not one frame at a time."""


class Processors:
    """Loads the preprocessing of an exported folder with transformers' Auto classes, on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def tokenizer(self) -> Any:
        """What AutoTokenizer loads."""
        return self._load("AutoTokenizer")

    @cached_property
    def image_processor(self) -> Any:
        """What AutoImageProcessor loads."""
        return self._load("AutoImageProcessor")

    @cached_property
    def processor(self) -> Any:
        """What AutoProcessor loads."""
        return self._load("AutoProcessor")

    def _load(self, auto_class: str) -> Any:
        import transformers

        return getattr(transformers, auto_class).from_pretrained(self.folder, trust_remote_code=False)


ProcessorCall = Callable[[Processors], Mapping[str, torch.Tensor]]
"""Prepares one row as a user of the export would, and returns a batch of one."""


@runtime_checkable
class Exports(Protocol):
    def write_processor(self, target: ExportTarget) -> list[str]:
        """Writes the field as transformers' files. Returns what the field does and they do not, each as a clause."""

    def processor_call(self, sample: Sample) -> ProcessorCall:
        """Reads a row's raw content now, and returns the call that prepares it once the folder is complete."""


class Examples(NamedTuple):
    """Holds generated rows, and a field that reads them."""

    rows: list[dict[str, object]]
    """Three rows, which hold the field's content under its own name."""
    field: Field
    """The field under settings that read them."""


@runtime_checkable
class MakesExamples(Protocol):
    def examples(self, folder: Path) -> Examples:
        """Generates rows to try an export on where the run's data is out of reach. Files may go into `folder`."""


class OnnxSteps(NamedTuple):
    """Describes how a field prepares a row, for those who run an ONNX export without sennit."""

    settings: dict[str, Any]
    """As JSON. Its `type` is one that interop/onnx/example.py knows."""
    length_varies: bool = False
    """Whether a row's arrays may have any size in their first dimension."""
    tokenizer: tokenizers.Tokenizer | None = None


@runtime_checkable
class ExportsToOnnx(Protocol):
    def settings_without_onnx(self) -> list[str]:
        """Names the field's settings that an export cannot carry out."""

    def onnx_steps(self) -> OnnxSteps: ...

    def onnx_row(self, sample: Sample) -> dict[str, object]:
        """Returns a row's raw content, as example.py takes it."""


def ready_arrays(field: Field, sample: Sample) -> dict[str, object]:
    """Returns the `onnx_row` of a field whose `type` is `arrays`, and whose caller gives the graph's own inputs."""
    return {field.key(key): array for key, array in field.load(sample).items()}
