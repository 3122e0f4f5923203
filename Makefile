PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: serve test test-slow test-all lint bench

serve: .venv/installed
	$(BIN)/polyrank serve HuggingFaceTB/SmolLM2-135M-Instruct --lora-dir examples/adapters $(ARGS)

test: .venv/installed
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/installed
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/polyrank bench $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
	touch $@
