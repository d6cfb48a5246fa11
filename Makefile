PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
DATA_OPTION := $(if $(DATA),--data $(DATA))

.PHONY: run demo test test-quick lint calibrate bench bench-vllm bench-sweep bench-grid

run: .venv/.installed
	$(BIN)/selfcorrect run --preset quick
	@echo "To use that command, first run: source .venv/bin/activate"
	@echo "Or open the report of a real study, which takes seconds and no model: make demo"

demo: .venv/.installed
	rm -rf .venv/demo
	$(BIN)/selfcorrect import docs/findings/six.zip --out .venv/demo
	-$(BIN)/python -m webbrowser "file://$(CURDIR)/.venv/demo/six/report.html" >/dev/null

test: lint .venv/.browser
	$(PYTEST)

test-quick: .venv/.installed-dev
	$(PYTEST) -m "not slow"

calibrate: .venv/.installed-dev
	$(BIN)/python -m tests.benchmarks.calibration $(DATA_OPTION)

bench: .venv/.installed-dev
	$(PIP) --editable ".[bench]"
	$(BIN)/python -m tests.benchmarks.workloads .venv/workloads.json $(DATA_OPTION) --scale $(or $(SCALE),1)
	$(BIN)/python -m tests.benchmarks.speed .venv/workloads.json $(OPTIONS)

bench-vllm: .venv/.installed-dev
	$(BIN)/python -m tests.benchmarks.beside_vllm $(DATA_OPTION) $(if $(VLLM),--vllm-python $(VLLM)) $(OPTIONS)

bench-sweep: .venv/.installed-dev
	$(BIN)/python -m tests.benchmarks.sweep $(DATA_OPTION)

bench-grid: .venv/.installed-dev
	$(BIN)/python -m tests.benchmarks.placement
	$(BIN)/python -m tests.benchmarks.groups
	$(BIN)/python -m tests.benchmarks.driver $(DATA_OPTION)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable ".[dev,train,inspect]"
	touch $@

.venv/.browser: .venv/.installed-dev
	command -v chromium || command -v chromium-browser || command -v google-chrome || $(BIN)/playwright install chromium \
		|| echo "No browser could be installed, so the tests that need one will skip."
	touch $@
