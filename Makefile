PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILE := $(BIN)/python -m tests.precompile
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test test-integration lint wheel bench

demo: $(VENV)/.core
	$(BIN)/captiondb demo demo/coco
	$(BIN)/captiondb pack demo/coco --split train -o demo/train.lmdb --overwrite
	$(BIN)/python examples/demo.py demo/train.lmdb demo/batch.png

test: $(VENV)/.test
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

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@

$(VENV)/.dev: $(VENV)/.test
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-peers/.ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --upgrade pip setuptools wheel
	.venv-peers/bin/python -m pip install --quiet torch torchvision numba opencv-python-headless lmdb litdata webdataset nvidia-dali-cuda120
	.venv-peers/bin/python -m pip install --quiet --no-build-isolation ffcv
	touch $@
