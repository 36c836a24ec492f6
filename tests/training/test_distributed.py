"""Real processes on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import sennit
from benchmarks import faults
from tests.helpers import (
    ROOT,
    as_file,
    assert_same,
    classify_config,
    curve,
    interrupted,
    language_config,
    merged,
    read_rows,
    start,
    steps_logged,
    wait_until,
    weights,
    write_chats,
    write_documents,
)
from tests.models.test_language import write_pictured_chats
from tests.tasks.test_tasks import retrieval_config

SGD = {"optimizer": {"type": "sgd", "lr": 0.05, "momentum": 0.9}, "model__dropout": 0}


def torchrun(*arguments, **options):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def on_ranks(count, jobs):
    Path("jobs.json").write_text(json.dumps(jobs))
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    script = Path(__file__).with_name("ranks_script.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    process = torchrun(*rendezvous, f"--nproc-per-node={count}", script, "jobs.json", env=environment)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output[-6000:]


def workers_of(process):
    return sorted(
        (each for each in psutil.Process(process.pid).children(True) if "RANK" in each.environ()),
        key=lambda each: each.environ()["RANK"],
    )


def stop_at(config, step):
    return merged(config, trainer__callbacks=[{"type": "signal_at", "step": step}])


@pytest.mark.slow
def test_one_two_and_three_ranks_train_alike(memes, models):
    shutil.copytree(memes, "data")
    Path("data/img/2.jpg").write_bytes(b"")
    for split, count in (("train", 15), ("val", 8)):  # Steps of 7, 7 and 1: uneven, and fewer samples than ranks.
        Path(f"data/{split}.jsonl").write_text("".join((memes / f"{split}.jsonl").read_text().splitlines(True)[:count]))
    shape = {"trainer__steps": 4, "trainer__batch_size": 7, "trainer__micro_batch_size": 2, **SGD}
    frozen = {"name": models.vit, "frozen": True}
    generating = {"type": "sft", "metrics": ["anls"], "max_new_tokens": 3, "generated_rows": 5}
    configs = {
        "classify": classify_config(Path("data"), model__encoders__image=frozen, **shape),
        "contrastive": retrieval_config(Path("data"), **shape),
        "mlm": language_config("mlm", models.bert, write_documents("d.jsonl", 4), **shape),
        "sft": language_config(generating, models.llama, write_chats("c.jsonl", 8), **shape),
        "lora": language_config(
            "sft", models.qwen2, "c.jsonl", model__lora={"r": 2}, trainer__activation_checkpointing=True, **shape
        ),
        "vlm": language_config(generating, models.llava, write_pictured_chats(), **shape),
    }
    for name, config in configs.items():
        sennit.train(config, f"output={name}")
    moving = classify_config(Path("data"), output="moving", trainer__steps=8, trainer__batch_size=7, model__dropout=0)

    def jobs(count):
        runs = [
            merged(c, output=f"{name}-{how}-{count}", trainer__strategy=how)
            for name, c in configs.items()
            for how in ("ddp", "fsdp")
        ]
        return [*runs, ["predict", "classify", "data/train.jsonl", "-o", f"{count}.jsonl"]]

    cramped = merged(configs["classify"], output="cramped", model__type="cramped", trainer__micro_batch_size="auto")
    on_ranks(2, [*jobs(2), "checkup", cramped, stop_at(merged(moving, trainer__strategy="fsdp"), 2)])
    interrupted(moving, 5)
    assert len(curve("moving")) == 5
    assert curve("cramped", "grad_norm") == pytest.approx(curve("classify", "grad_norm"), rel=1e-4)
    on_ranks(3, [*jobs(3), merged(moving, trainer__strategy="fsdp")])

    assert [row["step"] for row in read_rows("moving/metrics.jsonl") if row["split"] == "train"] == list(range(1, 9))
    assert curve("moving") == pytest.approx(curve(sennit.train(moving, "output=still")), abs=1e-4)
    alone = sennit.load("classify").predict("data/train.jsonl")
    for count in (2, 3):
        assert [row.get("proba", -1) for row in read_rows(f"{count}.jsonl")] == pytest.approx(
            [row.get("proba", -1) for row in alone], abs=1e-5
        )
        for name in configs:
            for other in (f"{name}-{how}-{count}" for how in ("ddp", "fsdp")):
                for key in ("loss", "grad_norm"):
                    assert curve(other, key) == pytest.approx(curve(name, key), rel=1e-4, abs=1e-5), (other, key)
                assert sennit.Run(Path(other)).metrics["val"] == pytest.approx(
                    sennit.Run(Path(name)).metrics["val"], rel=1e-4
                ), other
                assert read_rows(f"{other}/skipped.jsonl") == read_rows(f"{name}/skipped.jsonl")
                assert_same(weights(other), weights(name), 1e-4)
                assert sennit.Run(Path(other)).summary.get("examples") == sennit.Run(Path(name)).summary.get("examples")


def long_config(memes, **changes):
    encoders = {"image": {"width": 16}}
    return classify_config(memes, model__encoders=encoders, trainer__steps=100_000, trainer__save_every=5, **changes)


@pytest.mark.slow
def test_a_stalled_rank_is_named_and_ends_the_others(memes):
    process = start("train", as_file(long_config(memes, trainer__nproc=2, trainer__timeout=6)))
    wait_until(lambda: steps_logged("run") > 6 or process.poll() is not None)
    healthy, stalled = workers_of(process)
    stalled.suspend()
    wait_until(lambda: not healthy.is_running() or healthy.status() == psutil.STATUS_ZOMBIE, 60)
    stalled.kill()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 1
    assert "[rank-lost]" in output
    assert "Traceback" not in output
    assert list(Path("run/checkpoints").glob("step-*"))


@pytest.mark.slow
def test_sigterm_to_the_launcher_saves_the_step(memes):
    process = start("train", as_file(long_config(memes, trainer__nproc=2)), "trainer.save_every=100000")
    wait_until(lambda: steps_logged("run") > 2 or process.poll() is not None)
    process.send_signal(signal.SIGTERM)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 130, output
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"step-{steps_logged('run'):06d}"]


@pytest.mark.slow
def test_two_agents_with_their_own_caches_recover_from_a_killed_worker(memes, tmp_path):
    config = merged(long_config(memes, **SGD), trainer__steps=150, trainer__eval_every=150)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    rendezvous = (
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-id=test",
        "--max-restarts=3",
        "--nnodes=2",
    )
    agents = [
        torchrun(
            *rendezvous,
            f"--rdzv-conf=is_host={int(at == 0)}",
            "-m",
            "sennit",
            "train",
            as_file(config),
            "--overwrite",
            env=os.environ | {"SENNIT_CACHE": str(tmp_path / f"cache{at}")},
        )
        for at in range(2)
    ]
    try:
        wait_until(lambda: steps_logged("run") > 7 or agents[1].poll() is not None)
        workers_of(agents[1])[0].kill()
        outputs = [agent.communicate(timeout=300)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0], "".join(each[-3000:] for each in outputs)
    assert "Resuming" in "".join(outputs)
    assert curve("run")[:40] == pytest.approx(curve(sennit.train(config, "output=alone"))[:40], abs=1e-3)
    assert len(curve("run")) == 150


@pytest.mark.skipif(sys.platform != "linux", reason="the script forks")
@pytest.mark.slow
def test_kills_at_random_moments_change_nothing():
    subprocess.run([sys.executable, faults.__file__, "--kills", "4"], check=True)
