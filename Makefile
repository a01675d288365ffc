PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
PROTOS := $(wildcard protos/tesferry/v1/*.proto)

export AWS_EC2_METADATA_DISABLED := true
export PATH := $(abspath $(BIN)):$(abspath .tools/bin):$(PATH)

.PHONY: install demo test test-real test-k8s soak bench lint format protos

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo/demo.py

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3

test-real: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 -m real

test-k8s: $(INSTALLED)
	$(BIN)/pytest -m k8s tests/k8s

soak: $(INSTALLED)
	$(BIN)/python -m tests.faults.soak

bench: $(INSTALLED)
	.ci/install-tools
	$(BIN)/python -m bench

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

protos: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc --proto_path=protos \
		--python_out=libs --mypy_out=quiet:libs $(PROTOS)
	$(BIN)/python -m grpc_tools.protoc --proto_path=protos \
		--grpc_python_out=libs --mypy_grpc_out=quiet:libs \
		$(shell grep -l '^service ' $(PROTOS))
