PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-large lint bench gpu-check

demo: $(READY)
	$(BIN)/farm build examples/first -o out/first
	$(BIN)/python examples/first/use.py out/first

# Under PYTHONDONTWRITEBYTECODE, hundreds of processes would each compile the source, and pytest its plugins.
# Three run at once because some mostly wait, for a lease to end or a server to come back.
test: $(READY)
	tests/install-programs
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -p no:schemathesis --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-large: $(READY)
	tests/install-programs bazel:bazel
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[triton]'
	$(BIN)/pytest -m large

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	tests/install-programs nginx:nginx wrk:wrk
	$(BIN)/python -m benchmarks.cold
	$(BIN)/python -m benchmarks.transformer
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.accuracy 17
	$(BIN)/python -m benchmarks.calls
	$(BIN)/python -m benchmarks.library
	$(BIN)/python -m benchmarks.coordinator
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.lookups
	$(BIN)/python -m benchmarks.dashboard

gpu-check: $(READY)
	$(BIN)/python -m benchmarks.kernel_set out/timed
	$(BIN)/farm pack-check examples/tensorflow --timed out/timed -o out/gpu-check.pyz

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
