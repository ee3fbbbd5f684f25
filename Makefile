PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LINTERS := $(VENV)/linters

.PHONY: demo test lint docs histories chaos test-image test-upgrade
demo: $(VENV)/.installed
	$(BIN)/gpuslice demo $(ARGS)

# The tests often wait for a server, so three workers suit two cores.
# They start hundreds of servers. Under PYTHONDONTWRITEBYTECODE each would compile the source anew.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q gpuslice extender reconciler nodeagent
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

histories: $(VENV)/.installed-dev
	HISTORY_PODS=$${HISTORY_PODS:-1000000} $(BIN)/pytest -n 2 tests/histories

chaos: $(VENV)/.installed-dev
	CHAOS_PODS=$${CHAOS_PODS:-5000} $(BIN)/pytest -s -o faulthandler_timeout=0 tests/chaos

# Needs root, buildah and debootstrap, besides the kubelet tests' packages.
test-image: $(VENV)/.installed-dev
	$(BIN)/pytest -s -o faulthandler_timeout=0 -m image tests/image

# Needs the kubelet tests' packages, and the last release in git's history.
test-upgrade: $(VENV)/.installed-dev
	$(BIN)/pytest -o faulthandler_timeout=0 -m upgrade tests/install

lint: $(VENV)/.installed-dev $(LINTERS)/.complete
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build
	$(LINTERS)/bin/actionlint -shellcheck $(LINTERS)/bin/shellcheck
	$(LINTERS)/bin/shellcheck .ci/*

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs serve

$(LINTERS)/.complete: | $(VENV)/.installed-dev
	$(BIN)/python -P gpuslice/sim/cluster/fetch.py $(abspath $(LINTERS)) $(abspath $(LINTERS))-downloads actionlint==1.7.12 shellcheck==0.11.0
	rm -rf $(LINTERS)-downloads
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "gpuslice needs Python 3.11 or later; pass PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[demo]'
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.installed
