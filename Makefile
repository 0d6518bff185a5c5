MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# The GPU's tests, in Triton's interpreter. That is chosen when Triton is imported, so they are a job of their own.
INTERPRETED := TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=passive $(BIN)/pytest --confcutdir=tests/gpu tests/gpu

.PHONY: env serve wheel lint test test-slow test-gpu bench soak zoo

env: $(READY)

# torch goes first and alone, so that nothing else chooses its version.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: $(READY)
	$(BIN)/compile-engine serve $(MODEL) $(ARGS)

# With the CPU kernels for each x86 instruction set, or for those in VARIANTS, in dist/.
wheel: $(READY)
	$(BIN)/python -c 'from compile_engine.ops.cpu import native, prebuilt; \
		prebuilt.build_all(native.source_digest(), "$(VARIANTS)".split())'
	rm -rf build
	$(BIN)/python -m build --wheel --config-setting=--build-option=--plat-name=linux_x86_64
	rm -rf build ops/prebuilt_kernels

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Most of the time goes to the C++ compiler, so two files run at once. Idle OpenMP threads must then not spin.
test: $(READY)
	OMP_WAIT_POLICY=passive COMPILE_ENGINE_PRECOMPILE_HEADERS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)
	$(if $(ARGS),,$(INTERPRETED) --numprocesses 2)

test-slow: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[ray,slow-tests]'
	$(BIN)/pytest -m slow $(ARGS)
	$(if $(ARGS),,$(INTERPRETED) -m slow)

# On the Python that the machine has. It installs and downloads nothing.
test-gpu:
	@$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU.")'
	$(PYTHON) -m pytest --confcutdir=tests/gpu tests/gpu $(ARGS)
	$(PYTHON) -m benchmarks.gpu

bench: $(READY)
	$(BIN)/python -m benchmarks --model $(MODEL) $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.speculation)
	$(if $(ARGS),,$(if $(LLAMA_CPP),$(BIN)/python -m benchmarks.speculation --file-type q4_k_m))

soak: $(READY)
	$(BIN)/python -m benchmarks.soak $(ARGS)

zoo: $(READY)
	$(BIN)/python -m tests.zoo $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.zoo.images)
