# Each target sets up .venv from requirements.txt first, if that has not been done.
PYTHON ?= python3
BIN := .venv/bin
# The tests also check against this older library, which transformers needs. It cannot share an environment
# with the newer.
OLD_TOKENIZERS := .venv/tokenizers-0.23

.PHONY: setup demo test lint

setup: .venv/ready

demo: .venv/ready
	$(BIN)/bese demo

test: .venv/ready $(OLD_TOKENIZERS)
	BESE_TEST_OLD_TOKENIZERS=$(abspath $(OLD_TOKENIZERS)) $(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

$(OLD_TOKENIZERS): | .venv/ready
	$(BIN)/pip install --quiet --no-deps --target $@ tokenizers==0.23.3 transformers==5.27.1
