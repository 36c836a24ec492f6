import logging
import os
from pathlib import Path

import pytest
import torch

from sennit import registry
from tests import tiny
from tests.helpers import write_memes

os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("data") and not os.environ.get("SENNIT_TEST_DATA"):
        pytest.skip("needs SENNIT_TEST_DATA")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["SENNIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("sennit")
    yield
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _built_ins_come_back():
    """A plugin of one test may take the name of a built-in component."""
    yield
    for kind, registered in registry._registered.items():
        for name in registry.built_in(kind):
            registered.pop(name, None)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SENNIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tiny.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def memes(tmp_path_factory):
    return write_memes(tmp_path_factory.mktemp("memes"))


@pytest.fixture(scope="session")
def real():
    return Path(os.environ["SENNIT_TEST_DATA"]).resolve()


@pytest.fixture
def cli(capsys):
    """Run the command in this process: (exit status, standard output, standard error)."""
    from sennit.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = 0
        try:
            main(list(map(str, arguments)))
        except SystemExit as exit_:
            status = exit_.code or 0
        return status, *capsys.readouterr()

    return run
