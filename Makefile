PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test test-all test-docker lint protos bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# tritonclient needs these. Left to find that out, pip tries versions for minutes.
BOUNDS := 'protobuf<7' 'ml_dtypes<=0.5.4' 'grpcio-health-checking<1.82' 'grpcio-reflection<1.82'

# A stamp such as .venv/with-test says that the extra of that name is installed.
$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]' $(BOUNDS)
	touch $@

demo: $(VENV)/with-examples
	$(BIN)/python examples/embed.py

test: $(VENV)/with-test
	$(BIN)/python -m pytest -n 2 -m 'not slow'

# BASE_IMAGE, if the environment sets it, replaces the Dockerfile's.
test-docker: $(VENV)/with-test
	docker build --tag farcall-test --build-arg BASE_IMAGE .
	FARCALL_TEST_IMAGE=farcall-test $(BIN)/python -m pytest -m docker

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check

protos: $(VENV)/with-lint
	$(BIN)/python protos/generate.py

# With every extra that runs on a CPU, and the slow tests.
test-all: $(VENV)/with-test $(VENV)/with-dev
	$(BIN)/python -m pytest -n 2

# BENCHMARKS="calls models" picks some.
bench: $(VENV)/with-test $(VENV)/with-dev
	$(BIN)/python -m benchmarks $(BENCHMARKS)
