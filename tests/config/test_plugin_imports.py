"""A plugin imports the files beside it, and one that cannot be imported gets the fix for its cause."""

import shutil
import sys
from pathlib import Path

import pytest

import sennit
from sennit.config.plugins import load_function, modules_from_files
from tests.helpers import picture, refused, write_rows
from tests.training.small_runs import reviews, small_config, write_files


def function_in(folder, files):
    write_files(folder, {name: code.encode() for name, code in files.items()})
    return f"{Path(folder, 'transform.py').absolute()}:apply"


@pytest.mark.parametrize(
    ("code", "fix"),
    [("__import__('beside')", "`import` statement"), ("import not_installed", "install the package"), ("1/0", "mend")],
)
def test_the_fix_fits_the_cause(code, fix):
    function = function_in("code", {"beside.py": "K = 1", "transform.py": code})
    assert fix in refused("plugin-import", load_function, function).fix


def test_each_plugin_gets_its_own_siblings():
    files = {
        "transform.py": "from toolbox import scale\ndef apply():\n    import late\n    return scale.K + late.K",
        "toolbox/__init__.py": "",
        "toolbox/scale.py": "from .base import K",
        "late.py": "K = 100",
    }
    before = list(sys.path)
    functions = [load_function(function_in(f"p{k}", files | {"toolbox/base.py": f"K = {k}"})) for k in (1, 2)]
    assert [function() for function in functions] == [101, 102]
    assert load_function(function_in("p2", {"toolbox/base.py": "K = 30"}))() == 130
    assert sys.path == before
    assert {"toolbox.scale", "late"} <= {module.__name__ for module in modules_from_files()}


def test_a_sibling_that_another_module_hides_is_named(monkeypatch, caplog):
    write_files("elsewhere", {"hidden.py": b"K = 2"})
    monkeypatch.syspath_prepend("elsewhere")
    load_function(function_in("code", {"hidden.py": "K = 1", "transform.py": "import hidden\napply = print"}))
    assert "differs from code/hidden.py" in caplog.text.replace("\\", "/")


def test_a_model_keeps_the_siblings_of_its_transform():
    files = {
        "shade.py": "import torch\ndef flat():\n    return torch.full((3, 8, 8), 0.5)",
        "transform.py": "from shade import flat\ndef apply(image):\n    return flat()",
    }
    write_rows("train.jsonl", [row | {"image": picture("1.png")} for row in reviews()])
    fields = {"image": {"transform": function_in("code", files)}, "label": {}}
    config = small_config(data__val=None, data__fields=fields, model__encoders={"image": {}})
    sennit.train(config)
    expected = sennit.load("run", trust_code=True).predict([{"image": "1.png"}])
    assert load_function(function_in("code", {"shade.py": "def flat():\n    return 7"}))(None) == 7
    assert "shade.py" in refused("resume-differs", sennit.train, config).message
    shutil.rmtree("code")
    assert sennit.load("run", trust_code=True).predict([{"image": "1.png"}]) == expected
