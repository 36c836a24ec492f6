"""The `trainer` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from sennit.config.settings import Settings, SizeOrAuto, as_list, component, invalid_at
from sennit.training.deadline import Duration

Positive = Annotated[int, Field(ge=1)]
Callbacks = Annotated[
    list[Annotated[Any, PlainValidator(lambda value: component("callback", value))]],
    BeforeValidator(as_list),
]


class TrainerSettings(Settings):
    epochs: Positive = 3
    """Passes over the training split."""
    steps: Positive | None = None
    """If stated, the run has this many, whatever `epochs` says."""
    batch_size: Positive = 32
    """Samples in an optimizer step, over all ranks."""
    batch_tokens: Positive | None = None
    """If stated, a step has as many samples as fit this many tokens."""
    group_by_length: bool = False
    """Put samples of like length into one step. It helps models that run padded."""
    micro_batch_size: SizeOrAuto = "auto"
    """Samples in a forward pass. `auto` starts with a rank's whole share, and halves it when memory runs out."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the hardware has it. Trained weights and optimizer state stay fp32."""
    max_grad_norm: Annotated[float, Field(ge=0)] | None = 1.0
    """null or 0 clips nothing."""
    log_every: Positive = 10
    """In steps."""
    eval_every: Positive | None = None
    """In steps. After each epoch unless stated."""
    save_every: Positive | None = None
    """In steps. Unless stated, after each evaluation and every 15 minutes."""
    keep: Positive = 2
    """How many checkpoints."""
    monitor: str | None = None
    """The validation metric that picks the best model. The task's own choice unless stated."""
    patience: Positive | None = None
    """Stop after this many evaluations without a better model."""
    stop_at: dict[str, float] | None = None
    """Stop once each of these metrics is at least this good on val, as in {accuracy: 0.99}."""
    time_limit: Duration | None = None
    """Seconds, or a time such as "10m". Training stops early enough to end by then, with its best model."""
    nproc: Positive = 1
    """Processes on this machine, one for each GPU."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    timeout: Annotated[float, Field(gt=0)] = 600
    """Seconds that ranks wait for one that has died or stalled, and that those of `nproc` get to save when stopped."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    compile: bool = False
    """Run the repeated layers through torch.compile."""
    callbacks: Callbacks = []
    """Registered Callbacks, by name or as {type: ...}."""
    trackers: Callbacks = []
    """`tensorboard`, `wandb`, `mlflow`."""
    check: bool = True
    """Run the doctor first."""

    @model_validator(mode="after")
    def _one_device_each(self) -> Self:
        if self.nproc > 1 and (":" in self.device or self.device == "mps"):
            raise invalid_at(("device",), "is one device, and trainer.nproc asks for several.", "set it to auto.")
        return self
