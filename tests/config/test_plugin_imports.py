"""A plugin that cannot be imported gets the fix for its cause."""

from pathlib import Path

import pytest

from sennit.config.plugins import load_function
from tests.helpers import refused


@pytest.mark.parametrize(
    ("code", "fix"),
    [("from beside import K", "PYTHONPATH"), ("import not_installed", "install the package"), ("1 / 0", "mend")],
)
def test_the_fix_fits_the_cause(code, fix):
    Path("code").mkdir()
    Path("code/beside.py").write_text("K = 1")
    Path("code/transform.py").write_text(code)
    assert fix in refused("plugin-import", load_function, f"{Path('code/transform.py').absolute()}:apply").fix
