PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable
# A thread for each worker: with more, torch's and numpy's spin while they wait for one another.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
PAGE_TOOLS := .ci/page
SETUP := pyproject.toml setup.py constraints.txt $(wildcard build_backend/*.py llmctl/runners/fast/csrc/*)

# mypy and import-linter do not follow setup.py's folder mapping, so they check a copy laid out as installed.
as_installed = tree=$$(mktemp -d) && cp -R llmctl "$$tree" && cp -R cli serve "$$tree/llmctl" && cd "$$tree" && \
	"$(CURDIR)/$(BIN)"/$(1); status=$$?; rm -rf "$$tree"; exit $$status

.PHONY: demo test test-slow test-all test-no-compiler lint types benchmark stress trainers generated

demo: .venv/runnable
	$(BIN)/llmctl generate --adapter examples/adapter --temperature 0 "What is the capital of Canada?"

test: .venv/installed
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/installed
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

test-no-compiler: .venv/installed
	$(BIN)/python -m pytest -q tests/package/check_without_compiler.py $(ARGS)

lint: .venv/installed $(PAGE_TOOLS)/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(call as_installed,lint-imports --no-cache --no-logo "$(CURDIR)/pyproject.toml")
	$(PAGE_TOOLS)/node_modules/.bin/eslint --config $(PAGE_TOOLS)/eslint.config.js serve/page

types: .venv/installed $(PAGE_TOOLS)/node_modules
	$(call as_installed,mypy --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p llmctl)
	$(PAGE_TOOLS)/node_modules/.bin/tsc --project $(PAGE_TOOLS)

# llama-cpp-python compiles llama.cpp for this CPU, which takes minutes the first time.
benchmark: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --requirement benchmarks/requirements.txt
	$(BIN)/python benchmarks/cpu.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/drafts.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/draft_model.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/images.py)

# The ordinary tests already kill batches and cache builds.
stress: .venv/installed
	$(BIN)/python -m pytest -q benchmarks/stress tests/batch/test_batch.py::test_twenty_kills_lose_and_double_nothing \
		tests/fast/test_cache.py::test_a_build_that_is_killed_is_never_used $(ARGS)

# Installs five trainers into TRAINERS, which takes about 7 GB. They and their runs are kept for the next time.
TRAINERS ?= build/trainers
trainers: .venv/installed
	$(BIN)/python tests/trainers/train.py "$(TRAINERS)"
	TRAINERS_FOLDER="$(abspath $(TRAINERS))" $(BIN)/python -m pytest -q tests/trainers/check_*.py $(ARGS)

generated: .venv/installed
	$(BIN)/python scripts/generate_cli_files.py

# ESLint and tsc only check the page, which is served as it is written. They need Node 20.19 or later.
$(PAGE_TOOLS)/node_modules: $(PAGE_TOOLS)/package-lock.json
	cd $(PAGE_TOOLS) && npm ci --ignore-scripts --loglevel=error
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runnable: $(SETUP) | $(BIN)/python
	@echo "Installing llmctl into .venv, which takes a few minutes the first time."
	$(INSTALL) ".[serve]"
	@touch $@

.venv/installed: $(SETUP) | $(BIN)/python
	@echo "Installing llmctl and its test tools into .venv, which takes a few minutes the first time."
	$(INSTALL) ".[dev]"
	@# The tests read the chat templates that it ships, and never import it.
	$(BIN)/python -m pip install --quiet --no-deps trl==1.20.0
	@touch .venv/runnable $@
