PYTHON ?= python3
BIN := .venv/bin

.PHONY: venv demo test test-real lint bench

venv: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: venv
	$(BIN)/sennit demo

test: venv
	$(BIN)/pytest -q -n 2 -m "not data and not hub"

# The tests that need SENNIT_TEST_DATA or a model hub.
test-real: venv
	$(BIN)/pytest -q -m "data or hub"

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: venv
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks
