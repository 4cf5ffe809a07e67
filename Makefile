# Each target sets up .venv by itself. For another PyTorch build: make demo TORCH="torch --index-url URL"
PYTHON ?= python3
TORCH ?= torch==2.13.0
LOWEST ?= .lowest
BUILD_FILES := pyproject.toml setup.py $(wildcard src/segwright/kernels/*.[ch])
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

# Packages are compiled as they are first imported, which is far less than all of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration test-stand-in test-viewer test-slow test-lowest lint docs check-samples check-install gpu-kit benchmark-gpu

demo: .venv/has-demo
	$(BIN)/segwright demo

test: .venv/has-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow and not integration and not stand_in and not viewer"

test-integration: .venv/has-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "integration and not slow"

# In processes of their own, since PyTorch cannot forget the stand-in for a GPU.
test-stand-in: .venv/has-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m stand_in tests/devices

# In napari's window, which on Linux opens on a virtual display.
test-viewer: .venv/has-dev
	$(if $(filter Linux,$(shell uname)),xvfb-run --auto-servernum) $(BIN)/python -m pytest -m viewer tests/viewer

test-slow: .venv/has-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# The tests, with each dependency at exactly its lower bound. For some of them: make test-lowest TESTS=tests/volumes
test-lowest: $(LOWEST)/has-lowest
	$(LOWEST)/bin/python -m pytest -m "not slow" $(or $(TESTS),-n 2 --dist worksteal)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, in build/site. A broken link or anchor, or a page that mkdocs.yml does not list, fails it.
docs: .venv/has-dev
	$(BIN)/python -m mkdocs build --strict

check-samples:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" .ci/check-samples

check-install:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" .ci/check-install

# One target for each script in benchmarks/: make benchmark-training, make benchmark-prediction, ...
benchmark-training benchmark-prediction benchmark-preset: benchmark-%: .venv/has-dev .peers/has-peers
	$(BIN)/python benchmarks/$*.py

benchmark-blocks benchmark-checks benchmark-designing benchmark-ideas benchmark-instances benchmark-kernels benchmark-kills benchmark-memory benchmark-methods \
		benchmark-partial_labels benchmark-pretraining benchmark-ranks benchmark-reporting benchmark-scaling benchmark-shortcuts benchmark-tasks benchmark-viewer: benchmark-%: .venv/has-dev
	$(BIN)/python benchmarks/$*.py

benchmark-review: .venv/has-dev
	$(BIN)/python benchmarks/review.py build/accuracy

benchmark-magnification benchmark-painting: benchmark-%: .venv/has-dev
	$(BIN)/python benchmarks/$*.py build/$* $(SETS)

benchmark-few_labels: .venv/has-dev
	$(BIN)/python benchmarks/few_labels.py build/few_labels $(RUN)

benchmark-accuracy: .venv/has-dev
	$(BIN)/python benchmarks/accuracy.py build/accuracy $(SETS)

gpu-kit: .venv/has-dev
	$(BIN)/python benchmarks/gpu_kit.py

# Needs a CUDA build: make benchmark-gpu TORCH=torch. Without a network, see benchmarks/with-kit.
benchmark-gpu: .venv/has-dev
	status=0; for command in tests "dice hippocampus" "dice mr-acdc" "network --compile" ct; do \
		$(BIN)/python benchmarks/gpu.py $$command || status=1; done; exit $$status

.peers/has-peers:
	$(PYTHON) -m venv .peers
	.peers/bin/python -m pip install --quiet nnunetv2==2.8.1 monai
	touch $@

.venv/has-torch:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile $(TORCH)
	touch $@

.venv/has-demo: .venv/has-torch $(BUILD_FILES)
	$(BIN)/python -m pip install --quiet --no-compile $(TORCH) --editable ".[demo]"
	touch $@

# uv saves minutes on these many packages. It does not read pip's settings, so pip is there for what it cannot reach.
.venv/has-dev: .venv/has-torch $(BUILD_FILES)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv $(TORCH) --reinstall-package segwright --editable ".[dev,napari]" \
		|| $(BIN)/python -m pip install --quiet --no-compile $(TORCH) --editable ".[dev,napari]"
	touch $@

$(LOWEST)/has-lowest: $(BUILD_FILES)
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(PYTHON) .ci/lowest_bounds.py >$(LOWEST)/bounds.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --upgrade --reinstall-package segwright --constraint $(LOWEST)/bounds.txt --editable ".[dev]"
	touch $@
