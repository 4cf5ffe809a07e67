# Each target sets up .venv by itself. For another PyTorch build: make demo TORCH="torch --index-url URL"
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/has-demo
	$(BIN)/segwright demo

test: .venv/has-dev
	$(BIN)/python -m pytest

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-demo
	$(BIN)/python benchmarks/time_to_dice.py

.venv/has-torch:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH)
	touch $@

.venv/has-demo .venv/has-dev: .venv/has-%: .venv/has-torch pyproject.toml
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
