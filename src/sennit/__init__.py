"""Train image-text, video and language models on PyTorch from one YAML file.

Names are imported on first use, so that `import sennit` loads no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sennit.api.catalogue import Catalogue
    from sennit.api.chatting import Chat, chat
    from sennit.api.comparing import compare
    from sennit.api.explaining import Explain
    from sennit.api.exporting import export
    from sennit.api.extraction import extract
    from sennit.api.importing import import_mmf
    from sennit.api.inspection import check, evaluate, show
    from sennit.api.prediction import Predictor, load
    from sennit.api.training import Run, train
    from sennit.auditing import audit
    from sennit.batch import Batch, Head, Input
    from sennit.compat.field import Field
    from sennit.compat.model import Model
    from sennit.compat.task import Task
    from sennit.data import Source
    from sennit.doctor import Report, checkup
    from sennit.errors import BadSample, ConfigError, Finding, SennitError
    from sennit.metrics import EvaluationRow, Metric
    from sennit.models import Backbone, Blueprint, Network
    from sennit.models.encoders import Encoder
    from sennit.models.heads import Embeddings, HeadSpec, Logits, TokenLogits, UnfitBackbone
    from sennit.models.pretrained.loading import Pretrained
    from sennit.models.states import States, StateSizes, Tokens
    from sennit.padding import align_padding
    from sennit.ranks import Ranks
    from sennit.registry import register
    from sennit.scaffold import init
    from sennit.serving import serve
    from sennit.sweeping import Sweep, sweep
    from sennit.tasks import Forward, Loss, TrainStep
    from sennit.training import Callback

__version__ = "0.1.0"

__all__ = [
    "Backbone",
    "BadSample",
    "Batch",
    "Blueprint",
    "Callback",
    "Catalogue",
    "Chat",
    "ConfigError",
    "Embeddings",
    "Encoder",
    "EvaluationRow",
    "Explain",
    "Field",
    "Finding",
    "Forward",
    "Head",
    "HeadSpec",
    "Input",
    "Logits",
    "Loss",
    "Metric",
    "Model",
    "Network",
    "Predictor",
    "Pretrained",
    "Ranks",
    "Report",
    "Run",
    "SennitError",
    "Source",
    "StateSizes",
    "States",
    "Sweep",
    "Task",
    "TokenLogits",
    "Tokens",
    "TrainStep",
    "UnfitBackbone",
    "align_padding",
    "audit",
    "chat",
    "check",
    "checkup",
    "compare",
    "evaluate",
    "export",
    "extract",
    "import_mmf",
    "init",
    "load",
    "register",
    "serve",
    "show",
    "sweep",
    "train",
]

_HOMES = {
    "errors": ("BadSample", "ConfigError", "Finding", "SennitError"),
    "registry": ("register",),
    "padding": ("align_padding",),
    "batch": ("Batch", "Head", "Input"),
    "data": ("Source",),
    "compat.field": ("Field",),
    "compat.model": ("Model",),
    "compat.task": ("Task",),
    "models": ("Backbone", "Blueprint", "Network"),
    "models.pretrained.loading": ("Pretrained",),
    "ranks": ("Ranks",),
    "models.encoders": ("Encoder",),
    "models.heads": ("Embeddings", "HeadSpec", "Logits", "TokenLogits", "UnfitBackbone"),
    "models.states": ("StateSizes", "States", "Tokens"),
    "metrics": ("EvaluationRow", "Metric"),
    "tasks": ("Forward", "Loss", "TrainStep"),
    "training": ("Callback",),
    "doctor": ("Report", "checkup"),
    "api.training": ("Run", "train"),
    "api.inspection": ("check", "evaluate", "show"),
    "api.prediction": ("Predictor", "load"),
    "api.catalogue": ("Catalogue",),
    "api.explaining": ("Explain",),
    "api.chatting": ("Chat", "chat"),
    "api.extraction": ("extract",),
    "api.exporting": ("export",),
    "api.importing": ("import_mmf",),
    "auditing": ("audit",),
    "api.comparing": ("compare",),
    "scaffold": ("init",),
    "serving": ("serve",),
    "sweeping": ("Sweep", "sweep"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"sennit.{module}"), name)
    raise AttributeError(f"module 'sennit' has no attribute {name!r}")
