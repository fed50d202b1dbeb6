PYTHON ?= python3
BIN := .venv/bin
# A path under .venv, so that deleting the environment forgets the install.
INSTALLED := .venv/installed

.PHONY: demo test lint types

demo: $(INSTALLED)
	$(BIN)/llmctl generate --adapter examples/adapter --temperature 0 "Why is the sky blue?"

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setup.py's folder mapping, so it checks a copy laid out as installed.
types: $(INSTALLED)
	tree=$$(mktemp -d) && cp -R llmctl $$tree && cp -R cli serve $$tree/llmctl && cd $$tree && \
	$(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache -p llmctl; \
	status=$$?; rm -rf $$tree; exit $$status

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard llmctl/runners/fast/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
