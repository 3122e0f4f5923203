PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint bench

serve: .venv/installed
	$(BIN)/polyrank serve HuggingFaceTB/SmolLM2-135M-Instruct --lora-dir examples/adapters $(ARGS)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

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
