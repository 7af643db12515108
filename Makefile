PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready

NATIVE := farm/runtime/_native.abi3.so

.PHONY: native demo test test-large test-jax emulate lint bench gpu-check

demo: $(INSTALLED) native
	$(BIN)/farm build examples/first -o out/first
	$(BIN)/python examples/first/use.py out/first

# Under PYTHONDONTWRITEBYTECODE, hundreds of processes would each compile the source, and pytest its plugins.
# Four run at once because some mostly wait, for a lease to end or a server to come back.
# With the cores already busy, the idle threads of NumPy's BLAS and of PyTorch would only spin.
test: export OMP_NUM_THREADS := 1
test: $(READY) native
	tests/install-programs
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -p no:schemathesis --numprocesses 4 --dist loadfile --no-loadscope-reorder

test-large: $(READY) native
	tests/install-programs bazel:bazel nginx:nginx
	$(BIN)/pytest -m large

# The oldest release of JAX of the last six months, and the newest. They need Python 3.12 or later.
JAX_PYTHON ?= python3.12
JAX_RELEASES ?= 0.11.0 latest
test-jax: $(READY) native
	tests/jax-releases $(JAX_PYTHON) $(JAX_RELEASES)

# Everything that emulation can check. SUITES may name a folder of conformance suites, which has their runner, run.py.
COMPILER_TESTS := tests/workers/compiler
IN_PARALLEL := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -p no:schemathesis --numprocesses 2
PROGRAM_TESTS := $(addprefix $(COMPILER_TESTS)/frontend/,test_exact_values.py scalar/test_float8.py \
  legalize/test_hlo.py legalize/test_hlo_forms.py legalize/test_linalg.py \
  ops/test_order.py ops/test_tensorflow_graphs.py ops/test_whole_programs.py)
# Later releases of Triton no longer use the matrix instructions of sm_75.
OLD_TRITON := .venv/triton-3.2
$(OLD_TRITON): | $(READY)
	$(BIN)/pip install --quiet --disable-pip-version-check --target $@ triton==3.2.0 setuptools
emulate: $(READY) $(OLD_TRITON) native
	$(IN_PARALLEL) -m exhaustive $(COMPILER_TESTS)
	$(IN_PARALLEL) $(COMPILER_TESTS)/backends/emulation $(COMPILER_TESTS)/backends/test_simulator.py $(COMPILER_TESTS)/schedules/test_user_kernels.py
	for gpu in sm_80 gfx942; do $(IN_PARALLEL) --emulate $$gpu -k 'not host' $(PROGRAM_TESTS) || exit; done
	$(BIN)/python -m tests.fuzzing --count 1000 --targets sm_80,sm_90,gfx942,gfx1100 --rotate --jobs 2
ifdef SUITES
	for gpu in sm_80 gfx942; do PYTHONPATH=. $(BIN)/python $(SUITES)/run.py $(SUITES)/*.jsonl.xz --target $$gpu \
	  --engine tests.workers.compiler.backends.emulation.engine:compile || exit; done
endif

lint: $(READY) native
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) native
	tests/install-programs wrk:wrk
	benchmarks/serving/install-nginx
	$(BIN)/python -m benchmarks.cold
	$(BIN)/python -m benchmarks.transformer
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.weights
	$(BIN)/python -m benchmarks.torch_builds
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.programs
	$(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.compile_times
	$(BIN)/python -m benchmarks.torch_programs
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.linear_algebra
	$(BIN)/python -m benchmarks.yardstick
	$(BIN)/python -m benchmarks.convolutions
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.accuracy 17
	$(BIN)/python -m benchmarks.calls
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.library
	$(BIN)/python -m benchmarks.cuda_kernels
	$(BIN)/python -m benchmarks.triton_kernels
	$(BIN)/python -m benchmarks.coordinator
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.grpc_cache
	$(BIN)/python -m benchmarks.lookups
	$(BIN)/python -m benchmarks.crowd
	$(BIN)/python -m benchmarks.dashboard

gpu-check: $(READY) native
	$(BIN)/python -m benchmarks.gpu_check out/gpu-check
	$(BIN)/farm pack-check examples/tensorflow out/gpu-check/checked --timed out/gpu-check/timed $(if $(GPUS),-t $(GPUS)) -o out/gpu-check.pyz

native: $(NATIVE)

$(NATIVE): runtime/build_native.py $(shell find farm/runtime -name '*.[ch]') | $(BIN)/python-zig
	$(BIN)/python runtime/build_native.py

$(BIN)/python-zig:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check $$(grep -om1 'ziglang==[0-9.]*' pyproject.toml)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
