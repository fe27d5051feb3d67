# Each target sets up what it needs, in .venv and build/.
PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
MRPC ?= ../shared/data/mrpc/dev.tsv
# pip is told not to compile all of TensorFlow, so Python must be free to cache the part that is imported.
unexport PYTHONDONTWRITEBYTECODE

BUILD_REQUIRES = $(shell $(BIN)/python -c 'import shlex, setuptools.config.pyprojecttoml as toml; \
	print(shlex.join(toml.load_file("pyproject.toml")["build-system"]["requires"]))')
TF_ROOT = $(shell $(BIN)/python -c 'import importlib.util as u; print(u.find_spec("tensorflow").submodule_search_locations[0])')
CXX_FILES := $(shell find csrc examples -name '*.cc' -o -name '*.h' -o -name '*.c')
# A newer compiler's new warning should fail the tests, but not the demo.
WERROR := $(if $(filter test%,$(MAKECMDGOALS)),ON,OFF)
PIP_INSTALL := MODEL_MODIFIER_BUILD_DIR=build/op CMAKE_ARGS=-DMM_WERROR=$(WERROR) $(BIN)/pip install --quiet --no-compile

# $(call native,NAME,CMAKE OPTIONS) builds the C++ tests in build/NAME.
native = PATH="$(BIN):$$PATH" cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DTF_ROOT="$(TF_ROOT)" -DMM_OP=OFF \
	-DMM_TESTS=ON -DMM_WERROR=ON $(2) && $(BIN)/cmake --build build/$(1) --target native_tests

.PHONY: build wheels demo bench bench-wide report test test-slow native-tests test-native test-arm test-avx512 \
	test-no-avx test-sanitizers lint format

build: $(VENV)/built

$(VENV)/tools: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip setuptools
	@touch $@

$(VENV)/built: $(VENV)/tools setup.py CMakeLists.txt $(wildcard proto/*.* csrc/*/*)
	$(PIP_INSTALL) $(BUILD_REQUIRES)
	$(PIP_INSTALL) --no-build-isolation --editable '.[hub]'
	@touch $@

$(VENV)/dev: $(VENV)/built
	$(PIP_INSTALL) --no-build-isolation --editable '.[hub,serve,bench,mlperf,spark,dev]'
	@touch $@

$(VENV)/bench: $(VENV)/built
	$(PIP_INSTALL) --no-build-isolation --editable '.[serve,bench]'
	@touch $@

# Both wheels, in dist/. The op's needs TensorFlow's library, so only the runtime's can be a manylinux one.
wheels: $(VENV)/dev
	rm -rf dist build/lib.* build/wheels
	MODEL_MODIFIER_BUILD_DIR=build/op $(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .
	PATH="$(BIN):$$PATH" pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheels \
		--config-settings build-dir=$(CURDIR)/build/runtime ./runtime
	PATH="$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheels/*.whl

demo: build
	$(BIN)/python examples/sentiment.py

bench: $(VENV)/bench
	$(BIN)/python -m benchmarks.run --mrpc $(MRPC) $(ARGS)

bench-wide: $(VENV)/bench
	$(BIN)/python -m benchmarks.wide --mrpc $(MRPC) $(ARGS)

# For a CPU that docs/precision.md does not list as timed: the kernel tests, then the benchmark on two cores and on all.
report: $(VENV)/bench native-tests
	build/op/native_tests 2>/dev/null | sed 's/^/    /' >build/report.md
	for threads in $$(printf '%s\n' 2 $$(nproc) | sort -nu); do \
		echo && $(BIN)/python -m benchmarks.run --threads $$threads --workload 1x16 1x128 8x128 1x384 \
			--engine fused standalone onnxruntime openvino $(ARGS) || exit; \
	done >>build/report.md
	@cat build/report.md

lint: $(VENV)/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

test: lint test-native
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(ARGS)

test-slow: $(VENV)/dev
	$(BIN)/pytest -m slow $(ARGS)

# In the op's own build folder, so that the kernels are compiled once.
native-tests: build
	$(BIN)/cmake -S . -B build/op --log-level=WARNING -DMM_TESTS=ON -DMM_WERROR=$(WERROR)
	$(BIN)/cmake --build build/op --target native_tests

test-native: native-tests
	build/op/native_tests

# These two need Debian's g++-aarch64-linux-gnu and qemu-user, or their like.
test-arm: build
	$(call native,arm,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
	qemu-aarch64 -cpu max build/arm/native_tests
	qemu-aarch64 -cpu cortex-a53 build/arm/native_tests

# This needs the Bochs emulator, as the top of the script says.
test-avx512: build
	$(call native,static,-DCMAKE_EXE_LINKER_FLAGS=-static)
	util/test_in_bochs.sh build/static/native_tests avx_vnni avx512 avx512_vnni avx512_bf16 avx512_zen amx

test-no-avx: test-native
	qemu-x86_64 -cpu qemu64 build/op/native_tests

# TensorFlow itself is not instrumented, so the op's tests run with the runtime preloaded and without the leak check.
# Those that measure resident memory are left out, since AddressSanitizer holds on to what is freed.
SANITIZED = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:detect_container_overflow=0:allocator_may_return_null=1
test-sanitizers: $(VENV)/dev
	$(call native,thread,-DMM_SANITIZE=thread)
	build/thread/native_tests
	$(call native,address,'-DMM_SANITIZE=address;undefined' -DMM_OP=ON -Dpybind11_DIR="$$($(BIN)/pybind11-config --cmakedir)")
	build/address/native_tests
	$(BIN)/cmake --build build/address --target bert_op _encoder
	$(SANITIZED) MODEL_MODIFIER_OP_LIBRARY=$(CURDIR)/build/address/libbert_op.so \
		$(BIN)/pytest tests/op --capture=sys -k 'not leaves_no_weights and not working_memory'
	rm -rf build/address/runtime && cp -r runtime build/address/
	cp build/address/_encoder*.so build/address/runtime/model_modifier_runtime/
	$(SANITIZED) $(BIN)/pytest tests/runtime/test_folder.py --capture=sys -o 'pythonpath=. build/address/runtime'
