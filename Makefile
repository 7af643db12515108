PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint bench gpu-check

demo: $(READY)
	$(BIN)/farm build examples/first -o out/first
	$(BIN)/python examples/first/use.py out/first

test: $(READY)
	tests/install-programs
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	tests/install-programs
	$(BIN)/python -m benchmarks.cold
	$(BIN)/python -m benchmarks.library
	$(BIN)/python -m benchmarks.coordinator

gpu-check: $(READY)
	$(BIN)/farm pack-check examples/tensorflow -o out/gpu-check.pyz

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
