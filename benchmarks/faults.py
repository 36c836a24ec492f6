"""Kills training at random moments, and requires every restart to end with the uninterrupted run's weights.

Each trial has a cold cache, and the run saves after every step, so kills land in indexing, in encoding, in
checkpoints and in the model's files. Trials are forked from this process, to skip the seconds of importing. Linux only.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
sys.path.insert(0, str(Path(__file__).parent.parent))


def train_in_a_child(config: dict, name: str) -> int:
    if child := os.fork():
        return child
    import sennit

    status = 1
    try:
        os.environ["SENNIT_CACHE"] = f"{name}-cache"
        sennit.train(config, f"output={name}")
        status = 0
    finally:
        if status:
            sys.excepthook(*sys.exc_info())
        os._exit(status)


def caught_in(name: str) -> str:
    for phase, folder, pattern in (
        ("a checkpoint", name, "checkpoints/.*.partial"),
        ("saving the model", name, "**/.model*.partial"),
        ("a cache write", f"{name}-cache", "*/.*.partial"),
    ):
        if list(Path(folder).glob(pattern)):
            return phase
    if Path(name, "metrics.jsonl").exists():
        return "training or evaluation"
    return "filling the feature cache" if list(Path(f"{name}-cache").glob("features/*")) else "starting"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    wanted = parser.parse_args().kills
    import torch
    import torch._dynamo
    import torch.distributed.checkpoint

    import sennit.api.training  # noqa: F401
    from tests import helpers, tiny

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        models, rng, phases = tiny.Models(Path(scratch)), random.Random(0), Counter()
        config = helpers.classify_config(
            helpers.write_memes(Path("memes").absolute()),
            model__encoders={"image": {"width": 16}, "text": {"name": models.bert, "frozen": True}},
            data__fields__image={"column": "img", "size": 32, "augment": "crop", "cache": True},
            data__workers=2,
            trainer={"steps": 10, "batch_size": 12, "log_every": 1, "save_every": 1, "eval_every": 2},
        )
        config["trainer"]["check"] = False
        began = time.monotonic()
        assert os.waitpid(train_in_a_child(config, "whole"), 0)[1] == 0
        seconds = time.monotonic() - began
        for trial in range(10 * wanted):
            name = f"trial{trial}"
            child = train_in_a_child(config, name)
            time.sleep(rng.uniform(0, seconds))
            os.kill(child, signal.SIGKILL)
            if os.waitpid(child, 0)[1] != signal.SIGKILL:
                continue
            phases[caught_in(name)] += 1
            assert os.waitpid(train_in_a_child(config, name), 0)[1] == 0, f"{name} did not restart"
            torch.testing.assert_close(helpers.weights(name), helpers.weights("whole"), rtol=0, atol=0)
            assert helpers.curve(name) == helpers.curve("whole")
            if phases.total() == wanted:
                break
        assert phases.total() == wanted
        print(f"{wanted} kills, and the same weights after each: {dict(phases)}")


if __name__ == "__main__":
    main()
