PYTHON ?= python3
OUT ?= runs/demo
BIN := .venv/bin
LOCAL_UV := .tools/uv/bin/uv
UV := $(or $(shell command -v uv),$(LOCAL_UV))
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: demo test test-fast test-wheel lint pins generator

demo: .venv/installed
	$(BIN)/dynsc train demo --out $(OUT)

test: .venv/installed-dev
	$(PYTEST)

test-fast: .venv/installed-dev
	$(PYTEST) -m 'not slow and not gpu'

test-wheel: | $(UV)
	UV=$(abspath $(UV)) bash .ci/check-wheel

# The second check keeps the source importable on GPU images, which still ship Python 3.12.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff check --target-version py312 --select F821 .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Trains the built-in generator from nothing, and replaces the shipped one. Use a GPU.
generator: .venv/installed
	$(BIN)/python -m dynsc_trainer.builtin prompts configs/dynsc_configs/prompts
	test -d runs/generator/blank || $(BIN)/python -m dynsc_trainer.builtin blank runs/generator/blank
	$(BIN)/dynsc train shapes-sft --out runs/generator/sft
	$(BIN)/python -m dynsc_trainer.builtin pack runs/generator/sft/model configs/dynsc_configs/models/shapes

# Pins the latest release of every dependency.
pins: | $(UV)
	$(UV) pip compile --quiet --universal --upgrade --extra dev --no-annotate --custom-compile-command 'make pins' \
		--output-file constraints.txt pyproject.toml

.venv/installed: pyproject.toml constraints.txt | .venv/created
	$(UV) pip install --python .venv --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(UV) pip install --python .venv --constraint constraints.txt --editable '.[dev]'
	touch $@

# Replaces an environment of another Python version.
.venv/created: .python-version | $(UV)
	$(UV) venv --clear .venv
	touch $@

$(LOCAL_UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv
