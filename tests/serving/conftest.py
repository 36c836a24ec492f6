import pytest

import sennit
from tests.helpers import classify_config, merged


@pytest.fixture(scope="session")
def classifier(memes, tmp_path_factory):
    """It names a picture's colour. One label is markup, as a user's may be."""
    folder = tmp_path_factory.mktemp("classifier")
    rows = (memes / "train.jsonl").read_text().replace('"colour": "red"', '"colour": "<img src=x onerror=alert(1)>"')
    (folder / "train.jsonl").write_text(rows.replace('"img/', f'"{memes.as_posix()}/img/'))
    config = classify_config(memes, output=str(folder / "run"), data__train=str(folder / "train.jsonl"), data__val=None)
    return sennit.train(merged(config, data__fields__label={"column": "colour"}, trainer__steps=30)).path


@pytest.fixture(scope="session")
def dual(memes, tmp_path_factory):
    fields = {"image": {"column": "img", "size": 32}, "text": {}}
    config = classify_config(memes, task="contrastive", data__fields=fields, trainer__steps=1)
    config["model"] = {"type": "dual_encoder", "encoders": config["model"]["encoders"]}
    return sennit.train(config | {"output": str(tmp_path_factory.mktemp("dual") / "run")}).path
