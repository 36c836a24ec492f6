"""Run under torchrun: does each job of a JSON file in one set of processes, since starting them is the slow part."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import sennit
from sennit.cli import main
from sennit.errors import Interrupted
from sennit.models.backbones.concat import Concat
from sennit.training import distributed
from tests.helpers import refused


@sennit.register("cramped")
class Cramped(Concat):
    def forward(self, batch):
        if len(batch.samples) > 2:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(batch)


def do(job):
    if job == "checkup":
        report = sennit.checkup(torch.nn.Linear(1, 1), None, DataLoader(torch.ones(8, 1), 2, shuffle=True))
        assert "ranks-repeat" in [finding.code for finding in report.findings]
    elif isinstance(job, list):
        main(job)
    else:
        if job["model"]["type"] == "cramped":
            assert "resumes" in refused("out-of-memory", sennit.train, job).fix
        sennit.train(job)


if __name__ == "__main__":
    with distributed.joined(torch.device("cpu"), 120) as ranks:
        distributed.joined = lambda *_: nullcontext(ranks)
        for job in json.loads(Path(sys.argv[1]).read_text()):
            try:
                do(job)
            except Interrupted:
                pass
            except SystemExit as exit_:
                assert not exit_.code
