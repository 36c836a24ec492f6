"""What pip installs is what the code needs."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
TREES = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "src").rglob("*.py")}


def distribution(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_packages(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def required_extras(tree):
    """The module and the extra of each `require("module", "extra")`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "require":
            yield tuple(map(ast.literal_eval, node.args))


def test_every_imported_package_is_declared():
    declared = set(map(distribution, PYPROJECT["project"]["dependencies"]))
    providers = packages_distributions()
    # These folders are loaded only once their command has found its extra, which the next tests show.
    extras = PYPROJECT["project"]["optional-dependencies"]
    by_folder = {"serving": extras["serve"], "onnx": extras["onnx"]}
    importers = {
        package: path.name
        for path, tree in TREES.items()
        for package in imported_packages(tree)
        if distribution(package) not in map(distribution, by_folder.get(path.parent.name, ()))
    }
    assert {"torch", "yaml", "cloudpickle"} <= importers.keys()
    undeclared = {}
    for package in importers.keys() - sys.stdlib_module_names - {"sennit"}:
        if declared.isdisjoint(map(distribution, providers.get(package, []))):
            undeclared[package] = importers[package]
    assert undeclared == {}


def test_without_its_extra_serve_gives_the_install_command():
    script = "import sys; sys.modules.update(fastapi=None, starlette=None); import sennit.cli; sennit.cli.main()"
    done = subprocess.run([sys.executable, "-c", script, "serve", "run"], capture_output=True, text=True, check=False)
    assert "[serve]" in done.stderr


@pytest.mark.slow
def test_without_its_extra_an_onnx_export_gives_the_install_command():
    missing = "onnx=None, onnx_ir=None, onnxruntime=None, onnxscript=None"
    script = f"import sys; sys.modules.update({missing}); import sennit.cli; sennit.cli.main()"
    arguments = ["export", ROOT / "tests/compatibility/format_1/run", "-o", "out", "--format", "onnx"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert "[onnx]" in done.stderr


def test_an_optional_package_is_in_the_extra_that_its_message_names():
    extras = PYPROJECT["project"]["optional-dependencies"]
    required = {pair for tree in TREES.values() for pair in required_extras(tree)}
    assert ("pillow_heif", "heif") in required
    for module, extra in required:
        assert distribution(module) in map(distribution, extras[extra])


def test_every_dependency_has_a_lower_bound_and_no_upper_one():
    for requirement in PYPROJECT["project"]["dependencies"]:
        assert re.fullmatch(r"[\w.\[\]-]+>=[\d.]+", requirement)


def test_the_wheel_holds_py_typed():
    """Unless it is told otherwise, hatchling packs every file of src/sennit that .gitignore does not name."""
    assert PYPROJECT["build-system"]["build-backend"] == "hatchling.build"
    assert "hatch" not in PYPROJECT["tool"]
    marker = ROOT / "src/sennit/py.typed"
    assert marker.is_file()
    ignored = (ROOT / ".gitignore").read_text("utf-8").split()
    assert [pattern for pattern in ignored if marker.match(pattern)] == []
