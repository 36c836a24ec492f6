"""Builds the model that a run trains. Its new weights depend on the seed alone."""

from collections.abc import Mapping

import torch

from sennit import registry
from sennit.batch import Input
from sennit.errors import ConfigError
from sennit.experiment import inheriting, starting
from sennit.experiment.schema import ExperimentSettings
from sennit.models import Blueprint, Model
from sennit.models.pretrained.loading import Pretrained
from sennit.ranks import Ranks
from sennit.tasks import Task
from sennit.training.devices import Compute
from sennit.training.run_folder import RunFolder


def new_model(
    settings: ExperimentSettings, inputs: Mapping[str, Input], task: Task, compute: Compute, ranks: Ranks, resumes: bool
) -> Model:
    """The model on the host, with its pretrained weights, those of `init_from`, or the frozen ones of its run."""
    model_class, head = registry.lookup("model", settings.model.type), task.head
    hollow = settings.trainer.strategy == "fsdp" and ranks.size > 1 and not ranks.is_first
    run = RunFolder(settings.output)
    # A rank that loads no checkpoint cannot see what it lacks, and reads the first rank's record.
    recorded = starting.recorded_new_weights(run) if resumes or hollow else None
    pretrained = Pretrained(None, settings.model.dropout, trains_new=not resumes or recorded is not None)
    blueprint = Blueprint(inputs, head, pretrained, settings.data.layout != "padded", compute.dtype, hollow)
    with torch.random.fork_rng([]):
        if model_class.heads and head.kind not in model_class.heads:
            fits = {"embeddings": "dual_encoder", "logits": "concat"}.get(head.kind, "hf")
            message = f"the model {settings.model.type} cannot do the task {settings.task.type}."
            raise ConfigError("model-unfit", message, f"set model.type to {fits}.")
        torch.default_generator.manual_seed(settings.seed)
        model: Model = model_class(settings.model, blueprint)
        model.settle()
        model.unfreeze((recorded or ()) if resumes or hollow else model.new_weights)
        if resumes:
            starting.restore_frozen(model, run, task.fields)
        elif settings.model.init_from:
            inheriting.start_from(model, settings.model.init_from, task.fields)
    return model
