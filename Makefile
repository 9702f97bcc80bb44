PYTHON ?= python3
BIN = .venv/bin

.PHONY: install demo test gpu lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/softexposure demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

gpu: install
	$(BIN)/pytest -m gpu --junitxml=gpu-tests.xml
	$(BIN)/python -m benchmarks.gpu --out gpu-results.json

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
