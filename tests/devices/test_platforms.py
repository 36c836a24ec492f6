"""Windows, Slurm and network file systems, each stood in for by the one thing in which it differs."""

import signal
import socket
import sqlite3
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import sennit
from sennit import files
from sennit.data.cache.store import Store
from sennit.training import distributed, launching
from tests.helpers import refused
from tests.training.small_runs import small_config


def hold_open(monkeypatch, attempts):
    """Renaming fails that often, as it does on Windows while another program has the file open."""
    refusals, replace = iter(range(attempts)), Path.replace

    def replace_unless_held(source, target):
        if next(refusals, None) is not None:
            error = PermissionError(13, "The process cannot access the file")
            error.winerror = 32
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_held)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda seconds: None))


def test_a_file_that_another_program_holds_is_waited_for(monkeypatch):
    hold_open(monkeypatch, 3)
    files.write_text(Path("summary.json"), "new")
    hold_open(monkeypatch, 1000)
    assert "has it open" in refused("write-failed", files.write_text, Path("summary.json"), "newer").fix
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"summary.json": "new"}


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_torch_has_no_nccl(monkeypatch, has_nccl, backend):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    assert distributed.backend_for(torch.device("cuda", 0)) == backend


def test_launching_needs_no_libuv_on_windows_and_gives_the_signals_back(monkeypatch):
    store = dist.TCPStore

    def store_without_libuv(*arguments, use_libuv=True, **options):
        assert not use_libuv, "use_libuv was requested but PyTorch was built without libuv support"
        return store(*arguments, use_libuv=False, **options)

    monkeypatch.setattr(dist, "TCPStore", store_without_libuv)
    monkeypatch.setattr(launching, "sys", SimpleNamespace(platform="win32", executable=sys.executable))
    handler = signal.getsignal(signal.SIGTERM)
    launching.launch(2, ["--help"], timeout=60)
    assert signal.getsignal(signal.SIGTERM) is handler


def test_srun_without_torchrun_is_refused_unless_the_tasks_are_separate_runs(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    sennit.train(small_config(output="in-the-script"))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert "torchrun" in refused("config-value", sennit.train, small_config()).fix
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert sennit.train(small_config()).summary["status"] == "finished"


def test_machines_that_share_a_cache_never_lock_each_others_index(monkeypatch, cold_cache):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(cold_cache), fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    def store_on(machine):
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
        return Store("features", "shared")

    first, second = store_on("first"), store_on("second")
    first.put({"a": np.arange(3)})
    assert second.present(["a", "b"]) == {"a"}
    first.put({f"b{number}": np.arange(4) for number in range(200)})
    second.put({"c": np.arange(5)})
    assert len(list(first.path.glob("*.sqlite"))) == 2
    writer = sqlite3.connect(first._index_path)
    writer.execute("BEGIN EXCLUSIVE")
    assert {key: len(array) for key, array in second.get(["a", "b7", "c", "d"]).items()} == {"a": 3, "b7": 4, "c": 5}
    writer.close()
    first._index_path.write_bytes(b"torn" * 5000)
    assert set(second.get(["a", "c"])) == {"c"}
