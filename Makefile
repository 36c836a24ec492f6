PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest

.PHONY: venv demo test test-real test-gpu test-oldest lint docs bench

venv: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: venv
	$(BIN)/sennit demo

test: venv
	$(BIN)/pytest -q -n 2 -m "not data and not hub and not slow"

# The tests that need SENNIT_TEST_DATA or a model hub, or that take minutes.
test-real: venv
	$(BIN)/pytest -q -n 2 -m "data or hub or slow"

# The tests that need a CUDA device. Those of DDP and FSDP2 need two.
test-gpu: venv
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no CUDA device.')"
	$(BIN)/pytest -q -rs -m gpu

# `make test` with the lowest version that pyproject.toml allows of each direct dependency.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -q -n 2 -m "not data and not hub and not slow"

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --editable ".[dev]"
	touch $@

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in site/. A broken link fails it.
docs: venv
	$(BIN)/mkdocs build --strict

bench: venv
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks
