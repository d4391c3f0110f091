PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
TORCH := torch==2.13.0
CPU_TORCH_INDEX := https://download.pytorch.org/whl/cpu
# pip spends minutes resolving, and on compiling with one core. uv takes a mirror from UV_DEFAULT_INDEX.
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode $(TORCH)
# Compiling all of torch takes longer than importing what is used.
COMPILE := env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -c 'import torch._dynamo, torch.export'
RESOLVE := $(BIN)/uv pip compile -q pyproject.toml --python-version 3.11 --no-annotate --no-header
PYTEST_FLAGS ?= -q -rfEs -n 2 --dist loadfile
OLDEST_TESTS := tests/flows/test_pretrain.py::test_a_run_learns_and_becomes_champion $(addprefix tests/tasks/data/test_,images.py medical.py recordings.py)

.PHONY: demo test test-slow test-long test-oldest install lint types wheels constraints docs bench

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

$(VENV)/installed-core: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -c constraints.txt -e .
	$(COMPILE)
	touch $@

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -c constraints.txt -e ".[dev]"
	$(COMPILE)
	$(BIN)/python -m compileall -q jepaflow flows tasks models configs
	touch $@

constraints: install
	(head -1 constraints.txt; echo $(TORCH) | $(RESOLVE) --extra dev --universal -c -) > build/constraints.txt
	mv build/constraints.txt constraints.txt

# Every core dependency installs without a compiler on a Mac, and on Linux for Arm.
wheels: install
	for platform in aarch64-apple-darwin aarch64-manylinux_2_28; do \
		MACOSX_DEPLOYMENT_TARGET=14.0 $(RESOLVE) -c constraints.txt --only-binary :all: --python-platform $$platform >/dev/null || exit; \
	done

# The readers and a whole flow, on the oldest versions that pyproject.toml allows.
test-oldest: install
	$(MAKE) VENV=build/oldest $(abspath build/oldest)/bin/uv
	$(RESOLVE) --extra medical --extra physio --resolution lowest-direct --only-binary :all: | grep -iv '^nvidia\|^cuda\|^triton' > build/oldest.txt
	$(BIN)/uv pip install -q --python build/oldest/bin/python -r build/oldest.txt -e . hypothesis pytest pytest-xdist psutil
	OMP_NUM_THREADS=1 build/oldest/bin/pytest $(PYTEST_FLAGS) -m "not slow" $(OLDEST_TESTS)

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
