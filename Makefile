PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILE = $(BIN)/python -m tests.precompile
# PyTorch's idle threads would spin, on a core that the other worker needs.
PYTEST = OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadgroup

PYTHONS := $(shell sed -n 's/.*"Programming Language :: Python :: \(3\..*\)".*/\1/p' pyproject.toml)
python_oldest := $(firstword $(PYTHONS))
python_newest := $(lastword $(PYTHONS))
resolution_oldest := lowest-direct
resolution_newest := highest

.PHONY: demo test test-oldest test-newest test-integration lint wheel bench bench-gpu

demo: $(VENV)/.core
	$(BIN)/captiondb demo demo/coco
	$(BIN)/captiondb pack demo/coco --split train -o demo/train.lmdb --overwrite
	$(BIN)/python examples/demo.py demo/train.lmdb demo/batch.png

test: $(VENV)/.test
	$(COMPILE)
	$(PYTEST) -m "not integration"

test-oldest: BIN = .venv-oldest/bin
test-newest: BIN = .venv-newest/bin
test-oldest test-newest: test-%: .venv-%/.test
	$(COMPILE)
	$(PYTEST) -m "not integration"

test-integration: $(VENV)/.dev
	$(COMPILE)
	$(PYTEST) -m integration

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m build --outdir dist

# FFCV needs a compiler and system packages: see docs/benchmarks.md.
bench: $(VENV)/.dev .venv-peers/.ready
	$(BIN)/python -m benchmarks.loaders "$(COCO)" "$(LARGE)" --peers .venv-peers/bin/python --chart docs/speed.png

# It installs nothing, so that it runs without a network. ARGS are more flags for the script.
bench-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu "$(COCO)" $(ARGS)

$(VENV)/.core: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@

$(VENV)/.dev: $(VENV)/.test
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-oldest/.test .venv-newest/.test: .venv-%/.test: pyproject.toml
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=$(python_$*)
	$(@D)/bin/python -m pip install --quiet --root-user-action=ignore uv
	$(@D)/bin/python -m uv pip install --quiet --resolution $(resolution_$*) --editable ".[test]"
	touch $@

.venv-peers/.ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --upgrade pip setuptools wheel
	.venv-peers/bin/python -m pip install --quiet torch torchvision numba opencv-python-headless lmdb litdata webdataset nvidia-dali-cuda120
	.venv-peers/bin/python -m pip install --quiet --no-build-isolation ffcv
	touch $@
