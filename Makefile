PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
TORCH := torch==2.13.0
CPU_TORCH_INDEX := https://download.pytorch.org/whl/cpu
# pip spends minutes resolving, and on compiling with one core. uv takes a mirror from UV_DEFAULT_INDEX.
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode $(TORCH)
PYTEST_FLAGS ?= -q -rfEs -n 2 --dist loadfile

.PHONY: demo test test-slow test-long install lint types docs bench

demo: $(VENV)/installed-core
	$(BIN)/jepaflow run

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) -m "not slow"

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) -m "slow and not long"

test-long: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) -m long

install: $(VENV)/installed

# Without a GPU, look for the CPU build first: a local wheel, then PyTorch's index. PyPI's Linux build brings 3 GB of CUDA.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	nvidia-smi >/dev/null 2>&1 \
		|| $(BIN)/pip install -q --no-compile --no-index --no-deps $(TORCH) 2>/dev/null \
		|| $(BIN)/pip install -q --no-compile --retries 1 --no-deps --index-url $(CPU_TORCH_INDEX) $(TORCH) \
		|| echo "No CPU build of torch was found; taking PyPI's."
	$(BIN)/pip install -q uv

$(VENV)/installed-core: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e .
	touch $@

$(VENV)/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e ".[dev]"
	$(BIN)/python -m compileall -q jepaflow flows tasks models configs
	touch $@

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow package-dir, so it gets a tree of links in the installed shape.
types:
	rm -rf build/types/jepaflow && mkdir -p build/types/jepaflow
	cd build/types/jepaflow && ln -s ../../../jepaflow/*.py ../../../jepaflow/*/ ../../../configs ../../../flows ../../../models ../../../tasks .
	cd build/types && $(BIN)/mypy --config-file ../../pyproject.toml -p jepaflow

docs: install
	$(BIN)/python -m jepaflow.configs.reference > docs/config.md

# Flower cannot be installed beside Prefect, nor torchvision beside the CPU torch: the peers get their own venv (6 GB).
build/peer/installed: benchmarks/peer/requirements.txt
	$(PYTHON) -m venv build/peer
	build/peer/bin/pip install -q -r $<
	touch $@

bench: install build/peer/installed
	cd benchmarks && $(BIN)/python -m bench $(PARTS)
