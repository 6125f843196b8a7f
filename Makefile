# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
WORKDIR ?= runs/quickstart
INSTALL = $(VENV)/bin/python -m pip install --quiet --no-compile

.PHONY: quickstart install test lint

quickstart: install
	$(VENV)/bin/dpgeo train --config=quickstart --workdir=$(WORKDIR)

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -q --numprocesses=2 --dist=loadfile

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("dpgeo needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(VENV)/bin/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: setup.cfg | $(VENV)/bin/pip
	$(INSTALL) --editable '.[test,oracles,peers,lint]'
	@touch $(VENV)/.installed $@
