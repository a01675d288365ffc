PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
PROTOS := $(sort $(wildcard protos/tesferry/v1/*.proto))
PROTOC := $(BIN)/python -m grpc_tools.protoc --proto_path=protos
# An editable install has no bytecode, and tests that run as other users cannot write it.
COMPILE := $(BIN)/python -m compileall -q cli libs services
BUF ?= .tools/bin/buf
BASELINE := protos/baseline.binpb
GO_OUT ?= build/go
# Where Debian's packages put Go's gRPC and protobuf libraries.
GO_LIBRARIES ?= /usr/share/gocode

unexport PYTHONDONTWRITEBYTECODE
export AWS_EC2_METADATA_DISABLED := true
export PATH := $(abspath $(BIN)):$(abspath .tools/bin):$(PATH)

.PHONY: install demo test test-real test-k8s test-slurm soak bench lint format
.PHONY: protos manifests lint-protos baseline clients go-example

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(COMPILE)
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo/demo.py

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3

test-real: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 -m real

test-k8s: $(INSTALLED)
	$(BIN)/pytest -m k8s tests/k8s

# Cromwell installs itself first, which it could not do from the cluster's network.
test-slurm: $(INSTALLED)
	$(BIN)/python -c 'from tests.engines.wdl import Cromwell; Cromwell()'
	tests/slurm/cluster $(BIN)/pytest --numprocesses 3 -m slurm tests/slurm

soak: $(INSTALLED)
	$(BIN)/python -m tests.faults.soak
	$(BIN)/python -m tests.faults.cache_soak
	$(BIN)/python -m tests.faults.gateway_soak
	tests/slurm/cluster $(BIN)/python -m tests.faults.slurm_soak

bench: $(INSTALLED)
	.ci/install-tools
	which bwa samtools >/dev/null || { apt-get update -qq && apt-get install -y -qq bwa samtools; }
	$(COMPILE)
	$(BIN)/python -m bench

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy tools examples/python
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Everything that is generated and committed: the Python stubs, the reference pages, the schemas and the manifests.
protos: $(INSTALLED)
	mkdir -p build
	$(PROTOC) --python_out=libs --mypy_out=quiet:libs \
		--descriptor_set_out=build/protos.binpb --include_source_info --include_imports $(PROTOS)
	$(PROTOC) --grpc_python_out=libs --mypy_grpc_out=quiet:libs \
		$(shell grep -l '^service ' $(PROTOS))
	$(BIN)/python -m tools.reference build/protos.binpb docs/reference
	$(BIN)/python -m tools.config_schema build/protos.binpb libs/tesferry/config.schema.json
	$(BIN)/python -m tools.chart_schema libs/tesferry/config.schema.json k8s/chart
	$(MAKE) manifests

# The kustomize manifests that mirror the chart. It needs helm.
manifests: $(INSTALLED)
	$(BIN)/python -m tools.kustomize_manifests k8s/chart k8s

lint-protos:
	$(BUF) lint
	$(BUF) breaking --against $(BASELINE)

# Makes today's API the one that later changes must not break. Run it for each release.
baseline:
	$(BUF) build --exclude-source-info --output $(BASELINE)

clients: $(INSTALLED)
	mkdir -p $(GO_OUT)/src
	$(PROTOC) --go_out=$(GO_OUT)/src --go-grpc_out=$(GO_OUT)/src $(PROTOS)

go-example: clients
	GO111MODULE=off GOPATH=$(abspath $(GO_OUT)):$(GO_LIBRARIES) \
		go build -o $(GO_OUT)/bin/one-task ./examples/go
