PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
# Each process takes a run of neighbouring tests, so that few servers are started twice.
PARALLEL := -n 2 --dist worksteal

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# uv installs no bytecode, so with this set each server that a test starts would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo chat test test-all test-docker test-gpu test-emulated-gpu test-arm lint protos bench

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

# A stamp such as .venv/with-test says that the extra of that name is installed.
$(VENV)/with-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	touch $@

demo: $(VENV)/with-examples
	$(BIN)/python examples/embed.py

chat: $(VENV)/with-chat
	$(BIN)/python examples/chat.py

test: $(VENV)/with-test
	$(PYTEST) $(PARALLEL) -m 'not slow'

# With every extra that runs on a CPU, and the slow tests.
test-all: $(VENV)/with-test $(VENV)/with-dev
	$(PYTEST) $(PARALLEL)

# BASE_IMAGE, if the environment sets it, replaces the Dockerfile's.
test-docker: $(VENV)/with-test
	docker build --tag farcall-test --build-arg BASE_IMAGE .
	FARCALL_TEST_IMAGE=farcall-test $(PYTEST) -m docker

# These two have environments of their own: with CuPy in one, every server there looks for GPUs.
GPU ?= .venv-gpu
EMULATED ?= .venv-emulated-gpu
ON_CUDA := -m pytest -p tests.support.on_cuda tests/devices tests/kernels/test_values.py \
	tests/script/test_numpy.py tests/script/test_writes.py tests/script/test_language.py \
	tests/script/test_generated.py tests/script/test_library.py -k 'not many'

# The two builds of ONNX Runtime write the same files, so the one for GPUs goes in last.
$(GPU)/ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(GPU)
	$(BIN)/uv pip install --quiet --python $(GPU) --editable '.[test,tvm,cuda]'
	$(BIN)/uv pip uninstall --quiet --python $(GPU) onnxruntime
	$(BIN)/uv pip install --quiet --python $(GPU) --reinstall --no-deps onnxruntime-gpu
	touch $@

test-gpu: $(GPU)/ready
	@.ci/report-on-gpu $(GPU)/bin/python $(ON_CUDA)

$(EMULATED)/ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(EMULATED)
	$(BIN)/uv pip install --quiet --python $(EMULATED) --editable '.[test,tvm]' \
		'cupy-cuda13x==14.2.*' cuda-bindings 'cuda-toolkit[cccl,crt,cudart,nvrtc]==13.*'
	touch $@

# The same tests with the real CuPy, whose kernels g++ compiles for this machine's processor.
test-emulated-gpu: $(EMULATED)/ready
	PYTHONPATH=$(CURDIR)/tests/support/gpu_emulator $(EMULATED)/bin/python $(ON_CUDA) $(PARALLEL)

# A server for aarch64 under QEMU. It needs Debian.
test-arm: $(VENV)/with-test $(VENV)/with-tvm
	PATH=$(abspath $(BIN)):$$PATH .ci/with-arm-python $(PYTEST) -m arm

# An environment of its own, since the code generator holds protobuf back, which breaks tritonclient.
LINT ?= .venv-lint

$(LINT)/ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LINT)
	$(BIN)/uv pip install --quiet --python $(LINT) --editable '.[lint]'
	touch $@

lint: $(LINT)/ready
	$(LINT)/bin/ruff check .
	$(LINT)/bin/ruff format --check .
	$(LINT)/bin/mypy
	$(LINT)/bin/lint-imports
	$(LINT)/bin/python protos/generate.py --check

protos: $(LINT)/ready
	$(LINT)/bin/python protos/generate.py

# BENCHMARKS="calls models" picks some.
bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(BENCHMARKS)
