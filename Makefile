# Every target makes the environment that it needs. All it takes is Python 3.10+, make and a C++ compiler.
.NOTPARALLEL:  # targets share environments, and some tests measure
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= resnet50
OUT ?= out
CXX_FILES := $(shell find csrc tests kernels -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
CYTHON_FILES := $(wildcard $(addprefix kernels/tierbench_kernels/backends/cython/*.,pyx pxd pxi h txt))
SOURCES := pyproject.toml setup.py CMakeLists.txt $(filter csrc/%,$(CXX_FILES)) $(CYTHON_FILES)
EXTRAS ?= test,lint
DEV := $(VENV)/.with-$(EXTRAS)
EVERY_EXTRA := test,lint,cuda13,fleet,litert,mlperf,openvino,torch,transformers,tvm
# One release of PyTorch is tested, so that no upgrade starts a download of several GB.
PINS ?= $(if $(findstring torch,$*),torch==2.13.0)
PYTHON310 ?= python3.10
PYTHON313 ?= python3.13

.PRECIOUS: $(VENV)/.with-%
.PHONY: run test test-example test-pynq test-loops lint bench bench-language gpu-check clean
.PHONY: ci test-full test-fuzz test-packages test-py310 test-py313
.PHONY: test-sanitized test-simde test-arm test-cuda test-rtl

run: $(VENV)/.built
	$(BIN)/tierbench run $(MODEL) -o $(OUT)

# A file stays in one process, since its tests share what they compile. The tests start thousands of workers, and
# where PYTHONDONTWRITEBYTECODE is set, each would compile the source again.
test: $(DEV)
	$(BIN)/python -m compileall -q kernels microbench
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(SELECT) $(ARGS)

# As a vendor would: a backend and a runtime, each in its own package and found through its entry point. They go
# in a folder apart, so that the other tests do not see them. NOTSET names a test of something that is not claimed.
test-example: $(DEV)
	rm -rf build/example && mkdir -p build && cp -R examples build/example
	$(BIN)/python -m pip install --quiet --target build/example/site ./build/example/vendor ./build/example/runtime
	PYTHONPATH=build/example/site $(BIN)/pytest -q examples/vendor -k "not NOTSET"
	TIERBENCH_KEEP_DISTURBED=1 PYTHONPATH=build/example/site \
		$(BIN)/tierbench kernels --backend example --gemm 64x64x64 --budget 1
	PYTHONPATH=build/example/site $(BIN)/pytest -q examples/runtime

# PYNQ's own classes on a simulated board. It needs NumPy 1, so it has an environment of its own.
PYNQ_VENV := build/pynq-venv
test-pynq: $(PYNQ_VENV)/.built
	PYTHONPATH=kernels $(PYNQ_VENV)/bin/pytest -q tests/board $(ARGS)

$(PYNQ_VENV)/.built:
	$(PYTHON) -m venv $(PYNQ_VENV)
	$(PYNQ_VENV)/bin/python -m pip install --quiet 'pynq>=4,<5' hypothesis ml_dtypes psutil pytest
	touch $@

# The kernels' hot loops as GCC and Clang build them for x86 and Arm. It needs none of those processors.
test-loops: $(DEV)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python benchmarks/hot_loops.py $(TOOLCHAINS:%=--toolchain %) $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks/*.py
	$(BIN)/mypy training/*.py
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

bench: $(VENV)/.with-openvino,torch,tvm
	$(BIN)/python benchmarks/targets.py $(ARGS)

bench-language: $(VENV)/.with-transformers
	$(BIN)/python benchmarks/language.py $(ARGS)

bench-%: $(VENV)/.with-openvino,torch,tvm
	$(BIN)/python benchmarks/$*.py $(ARGS)

# This one installs nothing, so that it works on a borrowed machine that has CuPy and no network.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/lib/*/site-packages/cupy),$(BIN)/python,$(PYTHON))
gpu-check:
	PYTHONPATH=kernels:microbench$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) \
		benchmarks/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.with-%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@ $(VENV)/.built

# These two install every optional part, and a test that would skip for want of one fails: see tests/support/skips.py.
ci:
	TIERBENCH_MAY_SKIP="hardware outside" $(MAKE) EXTRAS=$(EVERY_EXTRA) TOOLCHAINS=gcc-x86 \
		lint test-example test-pynq test-loops test

PARTS ?= test test-example test-pynq test-loops test-fuzz test-packages test-py310 test-py313 \
	test-sanitized test-simde test-arm test-cuda test-rtl
MAY_SKIP ?= hardware
test-full:
	TIERBENCH_MAY_SKIP="$(MAY_SKIP)" $(MAKE) --keep-going EXTRAS=$(EVERY_EXTRA) $(PARTS)

test-fuzz: $(DEV)
	TIERBENCH_FUZZ_CASES=3000 $(BIN)/pytest -q tests/readers/test_fuzz.py tests/models/onnx/test_fuzz.py

test-packages: $(DEV)
	$(BIN)/pytest --verbose --durations 0 tests/installs.py $(ARGS)

# A compiled module has its Python's version in its name, so these share the checkout with $(VENV).
# They leave out PyTorch, of which PyPI has only CUDA builds of several GB, and CuPy needs NumPy 2.
NO_TORCH := not torch and not transformers
NO_TORCH_FILES := --ignore tests/features/test_modules.py --ignore-glob '*/test_torch_*.py'
test-py310:
	$(MAKE) test PYTHON=$(PYTHON310) VENV=build/py310 EXTRAS=test,fleet,litert,mlperf,openvino,tvm PINS="'numpy==1.26.*'" \
		SELECT="$(NO_TORCH_FILES) -k '$(NO_TORCH) and not cupy'"

test-py313:
	$(MAKE) test PYTHON=$(PYTHON313) VENV=build/py313 EXTRAS=test,cuda13,fleet,litert,mlperf,openvino,tvm PINS="'numpy>=2'" \
		SELECT="$(NO_TORCH_FILES) -k '$(NO_TORCH)'"

# The contract tests on builds that Python cannot load. docs/develop/development.md lists the system packages.
define harness
	$(BIN)/cmake -S . -B build/$(1) -DTIERBENCH_HARNESS=ON $(2)
	$(BIN)/cmake --build build/$(1) --parallel 2 -- --no-print-directory
endef
CONTRACT := $(BIN)/pytest -q $(addprefix tests/kernels/test_,contract.py matrix_units.py passes.py) \
	tests/kernels/test_self_check.py::test_right_kernels_pass \
	--deselect tests/kernels/test_contract.py::test_an_installed_backend
# The tests that multiply nothing. `passes` matches both test_other_passes and test_passes.py.
PASSES := pooling or elementwise or conversion or norms or transposition or concatenation or passes or whole_range
ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all

test-sanitized: $(DEV)
	$(call harness,sanitized,-DCMAKE_CXX_FLAGS_RELEASE="-O1 $(SANITIZE)")
	TIERBENCH_HARNESS=build/sanitized/harness $(CONTRACT)

# `test` covers AVX2. Plain AVX-512 gets the whole contract, and each other set only what it replaces.
REPLACED := (avx2-vnni and int8 or avx512 and not avx512-vnni or amx) and not (fp32 or fp16 or $(PASSES))
test-simde: $(DEV)
	$(call harness,simde,-DTIERBENCH_SIMDE=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1)
	TIERBENCH_HARNESS=build/simde/harness $(CONTRACT) -k "self_check or matrix_units or avx512-base \
		or $(REPLACED) or amx and (bf16 or exact_constants)"

# A Cortex-A76 has sdot, and `max` adds i8mm, bf16 and fmlal, so only their products run there. A Cortex-A53 would
# fault on them all, so it shows that the choice at run time is right.
test-arm: $(DEV)
	$(call harness,arm,$(ARM) -DCMAKE_EXE_LINKER_FLAGS=-static)
	TIERBENCH_HARNESS="qemu-aarch64 -cpu cortex-a76 build/arm/harness" $(CONTRACT) -k "neon and not (neon-base or neon-sdot)"
	TIERBENCH_HARNESS="qemu-aarch64 -cpu max build/arm/harness" $(CONTRACT) \
		-k "neon and not (neon-base or neon-sdot or $(PASSES)) and (int8 or fp16 or bf16 or nan)"
	TIERBENCH_HARNESS="qemu-aarch64 -cpu cortex-a53 build/arm/harness" $(CONTRACT) \
		-k "neon and int8 and not ($(PASSES))"
	$(BIN)/pytest -q tests/kernels/arm_cores.py

# The CUDA tests on the architectures and tiles that `test` leaves out.
test-cuda: $(DEV)
	TIERBENCH_EVERY_CARD=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile \
		$(addprefix tests/kernels/cuda/test_,contract.py products.py compiling.py)

# The RTL at the ends of its parameters' ranges, and the contract on more designs. Each is a build of its own.
test-rtl: $(DEV)
	TIERBENCH_RTL_CORNERS=1 $(BIN)/pytest -q tests/kernels/fpga/test_rtl.py \
		tests/kernels/fpga/test_engine_contract.py

clean:
	rm -rf $(VENV) build $(OUT) *.egg-info kernels/tierbench_kernels/backends/*/*.so
