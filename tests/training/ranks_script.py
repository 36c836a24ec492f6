"""Run under torchrun: does each job of a JSON file in one set of processes, since starting them is the slow part."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

import sennit
from sennit.cli import main
from sennit.errors import Interrupted
from sennit.training import distributed


@sennit.register("stop_at")
class StopAt(sennit.Callback):
    class Settings(sennit.Callback.Settings):
        step: int

    def on_step(self, step):
        if step == self.settings.step:
            os.kill(os.getpid(), 15)


if __name__ == "__main__":
    with distributed.joined(torch.device("cpu"), 120) as ranks:
        distributed.joined = lambda *_: nullcontext(ranks)
        for job in json.loads(Path(sys.argv[1]).read_text()):
            try:
                if isinstance(job, dict):
                    sennit.train(job)
                else:
                    main(job)
            except Interrupted:
                pass
            except SystemExit as exit_:
                assert not exit_.code
