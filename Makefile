PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
NEWEST_VENV := .venv-2.14
NEWEST_TORCH := torch==2.14.1 torchvision==0.29.1
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(SCRIPTS)
OPTIMUM_VENV := .venv-optimum
CONSUMERS := $(VENV)/genai-installed $(OPTIMUM_VENV)/installed tests/consumers/node_modules/.package-lock.json
NEWEST_BIN := $(NEWEST_VENV)/$(SCRIPTS)
DIFFUSION_TESTS := tests/consumers/test_optimum_diffusion.py
MULTIMODAL_TASKS := image-text-to-text audio-text-to-text

.PHONY: demo test lint test-operators test-vision test-consumers test-consumers-quick test-torches benchmarks sweep

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-operators: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto tests/exporter/test_opinfo.py --all-operators

test-vision: $(NEWEST_VENV)/vision-installed
	$(NEWEST_BIN)/python -m pytest -q -n auto --dist loadfile tests/vision

test-consumers-quick: $(CONSUMERS) $(NEWEST_VENV)/vision-installed
	$(BIN)/python -m pytest -q tests/consumers --ignore $(DIFFUSION_TESTS) -m quick
	$(NEWEST_BIN)/python -m pytest -q $(DIFFUSION_TESTS) -m quick

test-consumers: $(CONSUMERS) $(NEWEST_VENV)/vision-installed
	$(BIN)/python -m pytest -q tests/consumers --ignore $(DIFFUSION_TESTS) -m "not timm"
	$(NEWEST_BIN)/python -m pytest -q $(DIFFUSION_TESTS)
	$(NEWEST_BIN)/python -m pytest -q tests/consumers/test_transformers_js.py -m timm

test-torches: test test-vision
	$(MAKE) test VENV=$(NEWEST_VENV) TORCH="$(NEWEST_TORCH)"

# The processors of these tasks need torchvision. The first run skips them.
sweep: $(VENV)/installed $(NEWEST_VENV)/vision-installed
	$(if $(filter $(MULTIMODAL_TASKS),$(ARGS)),$(NEWEST_BIN),$(BIN))/python -m scripts.sweep $(ARGS)
	for task in $(if $(ARGS),,$(MULTIMODAL_TASKS)); do \
	  $(NEWEST_BIN)/python -m scripts.sweep $$task || exit; \
	done

benchmarks: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[peers]"
	$(BIN)/python benchmarks/export.py --chart docs/export-time.svg
	for name in optimize ir rewrite language hub hub_models decoding large_checkpoint; do \
	  $(BIN)/python benchmarks/$$name.py || exit; \
	done

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q -e ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@

$(NEWEST_VENV)/vision-installed: pyproject.toml
	$(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_BIN)/python -m pip install -q $(NEWEST_TORCH)
	$(NEWEST_BIN)/python -m pip install -q -e ".[vision]"
	touch $@

$(VENV)/genai-installed: $(VENV)/installed
	$(BIN)/python -m pip install -q onnxruntime-genai==0.18.0
	touch $@

$(OPTIMUM_VENV)/installed: tests/consumers/requirements.txt
	$(PYTHON) -m venv $(OPTIMUM_VENV)
	$(OPTIMUM_VENV)/$(SCRIPTS)/python -m pip install -q --no-compile torch==2.13.0 -r $<
	touch $@

# The one install script would download libraries for CUDA.
tests/consumers/node_modules/.package-lock.json: tests/consumers/package-lock.json
	npm ci --prefix tests/consumers --ignore-scripts --no-audit --no-fund
