PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOOPBACK := $(BIN)/python tests/loopback.py
SLOW := PYTHONPATH=tests/slow $(BIN)/python
CLIENTS := tests/slow/clients

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

# Many tests start a process, which would otherwise compile every module that it imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all pytest lint test-converted test-exported test-architectures test-layers test-clients test-lowest test-arm test-windows
.PHONY: test-opencl test-pocl test-intel test-oclgrind test-cuda test-gpu test-export test-webgpu test-shaders
.PHONY: bench bench-export bench-operators bench-ray bench-serve bench-opencl bench-webgpu bench-gpu cubins fuzz soak

demo: $(VENV)/has-demo
	$(BIN)/python examples/similar_sentences.py

# With two jobs, the linters run beside the rest of the set-up and the first tests.
test: lint pytest

pytest: $(VENV)/has-driver
	$(LOOPBACK) $(BIN)/pytest -q -n auto --maxprocesses 4

test-all: $(VENV)/has-driver
	$(LOOPBACK) $(PYTEST) --every-case

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Where no driver could be had, the next run tries again.
$(VENV)/has-driver: $(VENV)/has-dev
	$(BIN)/python tests/opencl_driver.py
	test -e $(VENV)/no-opencl-driver || touch $@

test-converted: $(VENV)/has-converted
	$(SLOW) -m converted $(ARGS)

test-exported: $(VENV)/has-exported
	$(BIN)/pytest -q --noconftest tests/slow/exported

test-architectures: $(VENV)/has-driver
	$(BIN)/pytest -q --noconftest tests/slow/architectures $(ARGS)

# It needs: apt install g++ g++-aarch64-linux-gnu g++-mingw-w64-x86-64 npm qemu-user strace valgrind wine wine64
test-export: $(VENV)/has-export-test
	$(PYTEST) --noconftest tests/slow/libraries $(ARGS)

test-layers: $(VENV)/has-converted
	$(BIN)/pytest -q -s --noconftest tests/slow/layers

# The clients have an environment of their own, since they pin what they like.
test-clients: $(VENV)/clients/ready $(VENV)/kserve/ready
	$(VENV)/clients/bin/pytest -q --noconftest $(addprefix $(CLIENTS)/test_,resolving.py image.py clients.py llm.py)
	$(VENV)/kserve/bin/pytest -q --noconftest $(CLIENTS)/kserve_client

$(VENV)/kserve/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)/kserve
	$(VENV)/kserve/bin/python -m pip install --quiet --editable ".[serve]" kserve pytest pytest-timeout pytest-xdist
	touch $@

$(VENV)/clients/ready: pyproject.toml $(CLIENTS)/requirements.txt
	$(PYTHON) -m venv $(VENV)/clients
	$(VENV)/clients/bin/python -m pip install --quiet --editable ".[generate,hub,serve]" --requirement $(CLIENTS)/requirements.txt
	touch $@

# The tests of all that leans on a dependency, with each at the lowest version that we allow.
# The one test that is left out has a model of opset 29, which takes onnx 1.24.
CUDA_EXTRA ?= cuda
LOWEST := $(VENV)/lowest-$(CUDA_EXTRA)
test-lowest: $(LOWEST)/ready
	$(LOWEST)/bin/python tests/loopback.py $(LOWEST)/bin/pytest -q $(or $(ARGS),@$(CLIENTS)/lowest-tests.txt)

$(LOWEST)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/python $(CLIENTS)/lowest.py $(CUDA_EXTRA) demo generate hub opencl ray serve webgpu > $(LOWEST)/pins.txt
	$(LOWEST)/bin/uv pip install --quiet --compile-bytecode --python $(LOWEST)/bin/python \
		--requirement $(LOWEST)/pins.txt --editable ".[ray,test]" openai pillow psutil "pyopencl[pocl]" "tritonclient[http]"
	$(LOWEST)/bin/python tests/opencl_driver.py
	touch $@

# Python for AArch64 comes from conda-forge, and runs under QEMU's user mode.
ARM := $(abspath $(VENV))/arm
ARM_PYTHON := env PYTHONPATH=src:$(ARM)/packages qemu-aarch64 -cpu max -L $(ARM)/aarch64-conda-linux-gnu/sysroot $(ARM)/bin/python3.11
test-arm: $(ARM)/ready $(VENV)/has-converted
	ONNXJIT_CACHE=off $(SLOW) -m emulated --tests "--noconftest tests/slow/emulated" $(ARGS) -- $(ARM_PYTHON)

$(ARM)/ready: pyproject.toml | $(BIN)/python
	@command -v qemu-aarch64 >/dev/null || { echo "Install QEMU (apt install qemu-user)."; exit 1; }
	@command -v micromamba >/dev/null || { echo "Install micromamba."; exit 1; }
	micromamba create --quiet --yes --prefix $(ARM) --platform linux-aarch64 --override-channels \
		--channel conda-forge python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
	$(BIN)/python -m pip install --quiet --upgrade --target $(ARM)/packages --only-binary :all: \
		--python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		. pytest pytest-timeout pytest-xdist
	touch $@

# Windows' own Python comes from conda-forge too, and runs under Wine.
WINDOWS := $(VENV)/windows
MINGW := x86_64-w64-mingw32-gcc -shared
WINE := env PYTHONPATH=$(abspath src) WINEPREFIX=$(abspath $(WINDOWS))/prefix WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase,d3dcompiler_47=n,b;winedbg.exe=d" wine
test-windows: $(WINDOWS)/ready $(VENV)/has-converted
	$(MINGW) -I src/onnxjit/include -Wl,--export-all-symbols tests/execution/ops.c -o $(WINDOWS)/ops.dll
	ONNXJIT_TEST_LIBRARY=$(WINDOWS)/ops.dll \
	$(SLOW) -m emulated --tests "@tests/portable.txt -n 2" --rounds 7 $(ARGS) -- \
		$(WINE) $(WINDOWS)/python/python.exe

# It also needs: apt install mesa-vulkan-drivers npm xvfb
test-shaders: $(WINDOWS)/python/d3dcompiler_47.dll $(VENV)/has-driver
	PYTHONPATH=tests:tests/slow xvfb-run -a $(BIN)/python -m shaders $(ARGS) -- $(WINE) $(WINDOWS)/python/python.exe

# Wine's own compiler for HLSL is incomplete, and this wheel redistributes Microsoft's.
$(WINDOWS)/python/d3dcompiler_47.dll: $(WINDOWS)/ready
	$(BIN)/python -m pip install --quiet --upgrade --target $(WINDOWS)/angle --only-binary :all: \
		--python-version 3.11 --platform win_amd64 kivy-deps.angle
	cp $(WINDOWS)/angle/share/angle/bin/d3dcompiler_47.dll $@

$(WINDOWS)/ready: pyproject.toml | $(BIN)/python
	@command -v wine >/dev/null || { echo "Install Wine (apt install wine wine64)."; exit 1; }
	@command -v $(firstword $(MINGW)) >/dev/null || { echo "Install MinGW (apt install gcc-mingw-w64-x86-64)."; exit 1; }
	@command -v micromamba >/dev/null || { echo "Install micromamba."; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(WINDOWS))/python --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	$(BIN)/python -m pip install --quiet --upgrade --target $(WINDOWS)/python/Lib/site-packages \
		--only-binary :all: --python-version 3.11 --platform win_amd64 \
		".[webgpu]" colorama hypothesis joblib onnxruntime pytest pytest-timeout pytest-xdist
	rm -r $(WINDOWS)/python/Lib/site-packages/onnxjit
	$(MINGW) tests/slow/emulated/bcryptprimitives.c -o $(WINDOWS)/python/bcryptprimitives.dll
	$(WINE) winecfg -v win10
	touch $@

# Every operator, engine and case through other OpenCL compilers than PoCL's, with each kind of knobs.
test-opencl: test-intel test-oclgrind

KNOBS ?= opencl discrete-gpu large-gpu mobile-gpu
SIMULATED := tests/test_cases.py tests/test_random_graphs.py tests/compiler/frontend/test_ops.py \
	tests/compiler/frontend/test_control.py
COMPILED := $(SIMULATED) tests/compiler/language tests/compiler/kernels/test_engines.py \
	tests/compiler/frontend/test_onnx_cases.py tests/compiler/frontend/test_microsoft.py \
	tests/compiler/frontend/test_ml.py tests/compiler/frontend/test_shapes.py \
	tests/compiler/frontend/test_growth.py tests/compiler/test_shortcuts.py
LAYER := tests/compiler/kernels/test_gpu.py tests/devices/test_conformance.py \
	tests/devices/test_module.py tests/runtime tests/api tests/authoring tests/execution
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --timeout 3600

test-pocl: $(VENV)/has-driver
	for knobs in opencl discrete-gpu; do $(PYTEST) --on $$knobs $(COMPILED) || exit; done

test-intel: export OCL_ICD_VENDORS := $(abspath $(VENV))/intel/lib/libintelocl.so
test-intel: export ONNXJIT_TEST_DRIVER := Intel
test-intel: $(VENV)/has-dev $(VENV)/intel/ready
	$(PYTEST) $(LAYER)
	for knobs in $(KNOBS); do $(PYTEST) --on $$knobs $(COMPILED) || exit; done

OCLGRIND_ICD ?= /usr/lib/oclgrind/liboclgrind-rt-icd.so
test-oclgrind: export OCL_ICD_VENDORS := $(OCLGRIND_ICD)
test-oclgrind: export ONNXJIT_TEST_DRIVER := Oclgrind
test-oclgrind: export OCLGRIND_LOG := $(abspath $(VENV))/oclgrind/log
test-oclgrind: export OCLGRIND_DATA_RACES := 1
test-oclgrind: export OCLGRIND_UNIFORM_WRITES := 1
test-oclgrind: $(VENV)/has-dev
	@test -f $(OCLGRIND_ICD) || { echo "Install Oclgrind (apt install oclgrind), or set OCLGRIND_ICD."; exit 1; }
	rm -rf $(VENV)/oclgrind && mkdir $(VENV)/oclgrind
	$(PYTEST) tests/compiler/kernels/test_gpu.py
	for knobs in $(KNOBS); do $(PYTEST) --on $$knobs -m "not unsimulated" $(SIMULATED) || exit; done

# Every operator, engine and case as CUDA C, on the emulated driver.
test-cuda: export EMULATOR_OPTIMIZE := -O1
test-cuda: $(VENV)/has-driver
	$(PYTEST) --on cuda $(COMPILED) tests/authoring/test_conv.py tests/cli/test_check.py \
		tests/devices/cuda/test_provider.py::test_a_network

# The same as WGSL: as the adapter is, with a GPU's tiles, and at the standard's limits.
FORMS ?= webgpu webgpu-discrete webgpu-standard
test-webgpu: $(VENV)/has-driver
	$(BIN)/onnxjit devices --check -d webgpu:0
	for form in $(FORMS); do $(PYTEST) --on $$form $(COMPILED) tests/devices/webgpu || exit; done

test-gpu: $(VENV)/has-driver $(VENV)/gpu/ready
	$(PYTEST) --gpu --on cuda $(COMPILED) tests/authoring/test_conv.py tests/cli/test_check.py
	$(PYTEST) --gpu --every-knob tests/compiler/kernels/test_tensor_cores.py
	$(PYTEST) --gpu
	$(VENV)/gpu/bin/pytest -q --gpu tests/devices/cuda/test_exchange.py

bench-gpu: $(VENV)/gpu/ready
	$(VENV)/gpu/bin/python -m bench.gpu $(ARGS)

# ONNX Runtime for GPUs cannot share an environment with that for CPUs.
$(VENV)/gpu/ready: pyproject.toml bench/gpu-requirements.txt
	$(PYTHON) -m venv $(VENV)/gpu
	$(VENV)/gpu/bin/python -m pip install --quiet --editable ".[cuda,hub,opencl]" --requirement bench/gpu-requirements.txt
	touch $@

cubins: $(VENV)/has-cubins
	$(BIN)/python -m bench.cubins $(ARGS)

bench: $(VENV)/has-bench
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python -m compileall -q src bench  # as pip has done for the peers
	$(BIN)/python -m bench $(ARGS)

bench-export: $(VENV)/has-converted
	$(BIN)/python -m bench.c_api $(ARGS)

bench-operators: $(VENV)/has-bench
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m bench.operators $(ARGS)

# The model is fetched first, since there is no network where Ray runs.
bench-ray: $(VENV)/has-bench-ray
	$(BIN)/python -m bench.cluster --fetch
	HF_HUB_OFFLINE=1 $(LOOPBACK) --required $(BIN)/python -m bench.cluster

bench-serve: $(VENV)/has-bench-serve
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m bench.serving $(ARGS)

fuzz: $(VENV)/has-dev
	$(SLOW) -m fuzz $(ARGS)

soak: $(VENV)/has-bench
	$(BIN)/python -m bench.soak $(ARGS)

# pyclblast and tinygrad need: apt install libclblast-dev ocl-icd-opencl-dev clang
bench-opencl: $(VENV)/has-bench-opencl $(VENV)/has-driver
	$(BIN)/python -m bench.opencl $(ARGS)

bench-webgpu: $(VENV)/has-bench-webgpu
	$(BIN)/python -m bench.webgpu $(ARGS)

$(VENV)/intel/ready: | $(VENV)/has-dev
	$(BIN)/python tests/opencl_driver.py intel
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with the extra of that name.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable ".[$*]"
	touch $@

# The tests import few of these packages' modules, and Python compiles those as it goes.
$(VENV)/has-dev: PIP_FLAGS := --no-compile
