CKPT ?= HuggingFaceTB/SmolLM2-135M
PYTHON ?= python3
BIN := .venv/bin

.PHONY: check test lint install pins

check: install
	$(BIN)/verify-llama check --ckpt "$(CKPT)"

# perf/ runs alone, because its invariants need an idle machine. Without a baseline, benchmarks only check outputs.
test: install
	$(BIN)/pytest oracles properties parity tests -n auto --maxprocesses=8 -q
	$(BIN)/pytest perf --benchmark-disable -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --build-constraint constraints.txt \
		--editable ".[dev]"
	touch $@

# Pins the latest release of every package that `make install` installs, indirect dependencies included.
pins: install
	$(BIN)/uv pip compile --quiet --upgrade --no-annotate --custom-compile-command "make pins" \
		--python $(BIN)/python --extra dev --group build --output-file constraints.txt pyproject.toml
