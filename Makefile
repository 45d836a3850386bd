# Each target sets up what it needs, in .venv/ and build/. PYTHON picks the interpreter, TESTS the tests,
# AREA a folder of the source, and BENCH one benchmark.
IS_NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.11 python3.12 python3.13; do $$p -c '$(IS_NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
BY_FILE := --dist loadfile --no-loadscope-reorder
EDITABLE := --config-settings editable_mode=strict --editable

# A strict editable install links each file, so the list of files is part of its stamp's name.
FILE_LIST := $(shell find compiler driver passes runtime -type f ! -name '*.pyc' ! -name '*.so' | LC_ALL=C sort | cksum | cut -d' ' -f1)
CORE := build/installed-$(FILE_LIST)
DEVELOPMENT := .venv/development-installed
ARM_TOOLS := build/arm-tools/installed
VELA := build/vela/installed

export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/build/arm-tools/bin:$(CURDIR)/build/vela/bin

.PHONY: demo check test test-slow lint format bench arm-tools vela clean
.NOTPARALLEL:

demo: $(CORE)
	$(BIN)/python samples/demo.py build/demo

test: $(DEVELOPMENT) $(CORE)
	$(BIN)/pytest -n auto --maxprocesses 4 $(BY_FILE) $(TESTS)

check: $(DEVELOPMENT) $(CORE)
	$(if $(AREA),,$(error name a folder of the source, as in AREA=compiler/cpu/kernels))
	$(BIN)/ruff check $(AREA) tests/$(AREA)
	$(BIN)/pytest -n 2 $(BY_FILE) tests/$(AREA)

test-slow: $(DEVELOPMENT) $(CORE)
	$(BIN)/pytest -n 2 $(BY_FILE) -m slow $(TESTS)

lint: $(DEVELOPMENT) $(CORE)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tosakit
	$(BIN)/lint-imports

format: $(DEVELOPMENT)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(DEVELOPMENT) $(CORE)
	$(BIN)/python -m benchmarks $(BENCH)

arm-tools: $(ARM_TOOLS)

vela: $(VELA)

clean:
	rm -rf .venv build *.egg-info

.venv/pyvenv.cfg:
	$(if $(PYTHON),,$(error tosakit needs Python 3.11 or newer; name one with PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

$(CORE): .venv/pyvenv.cfg pyproject.toml requirements/pins.txt setup.py $(wildcard runtime/*.c)
	@echo "Installing tosakit into .venv"
	@rm -f build/installed-*
	@$(INSTALL) -c requirements/pins.txt $(EDITABLE) .
	@$(BIN)/python -m compileall -q build/__editable__*
	@touch $@

$(DEVELOPMENT): .venv/pyvenv.cfg pyproject.toml requirements/pins.txt requirements/dev.txt
	@echo "Installing PyTorch, TensorFlow and the development tools into .venv; this takes some minutes"
	@$(INSTALL) -r requirements/dev.txt $(EDITABLE) '.[keras,onnx,torch]'
	@touch $@

$(ARM_TOOLS) $(VELA): build/%/installed: .venv/pyvenv.cfg requirements/%.txt
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -r requirements/$*.txt
	@touch $@
