"""Builds the model that a run trains. Its new weights depend on the seed alone."""

from collections.abc import Mapping

import torch

from sennit import registry
from sennit.batch import Input
from sennit.errors import ConfigError
from sennit.experiment import inheriting, starting
from sennit.experiment.schema import ExperimentSettings
from sennit.experiment.sharing import heads_and_builder
from sennit.models import Blueprint, Network
from sennit.models.pretrained.loading import Pretrained
from sennit.ranks import Ranks
from sennit.tasks import Task
from sennit.training.devices import Compute
from sennit.training.run_folder import RunFolder


def new_model(
    settings: ExperimentSettings, inputs: Mapping[str, Input], task: Task, compute: Compute, ranks: Ranks, resumes: bool
) -> Network:
    """Builds the model on the host, with its pretrained weights, those of `init_from`, or its run's frozen ones."""
    if settings.trainer.strategy == "fsdp" and getattr(settings.model, "quantize", None):
        message = "model.quantize cannot be used with trainer.strategy=fsdp, which does not shard weights in 4 bits."
        raise ConfigError("config-value", message, "set trainer.strategy=ddp, or remove model.quantize.")
    heads, network_of = heads_and_builder(task, inputs)
    on_meta_device = settings.trainer.strategy == "fsdp" and ranks.size > 1 and not ranks.is_first
    run = RunFolder(settings.output)
    # A rank that loads no checkpoint cannot see what it lacks, and reads the first rank's record.
    recorded = starting.recorded_new_weights(run) if resumes or on_meta_device else None
    pretrained = Pretrained(None, settings.model.dropout, trains_new=not resumes or recorded is not None)
    blueprint = Blueprint(inputs, heads, pretrained, settings.data.layout != "padded", compute.dtype, on_meta_device)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        model = network_of(registry.lookup("model", settings.model.type).build(settings.model, blueprint))
        model.finish_building()
        if not task.uses_dropout:
            model.keep_in_evaluation_mode(model.backbone)
        model.unfreeze((recorded or ()) if resumes or on_meta_device else model.new_weights)
        if resumes:
            starting.restore_frozen(model, run, task.fields)
        elif settings.model.init_from:
            inheriting.start_from(model, settings.model.init_from, task.fields)
    return model


def model_without_weights(
    settings: ExperimentSettings, inputs: Mapping[str, Input], task: Task, compute: Compute, resumes: bool
) -> Network:
    """Builds the same model on the meta device, where it has its shapes and takes no memory. It cannot be run."""
    heads, network_of = heads_and_builder(task, inputs)
    trains_new = not resumes or starting.recorded_new_weights(RunFolder(settings.output)) is not None
    pretrained = Pretrained(None, settings.model.dropout, trains_new)
    blueprint = Blueprint(inputs, heads, pretrained, frozen_dtype=compute.dtype, on_meta_device=True)
    with torch.random.fork_rng([]):
        return network_of(registry.lookup("model", settings.model.type).build(settings.model, blueprint))
