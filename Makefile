# Each target sets up what it needs. `make demo` and `make test` need only Python 3.11+ and a C++20 compiler.
PYTHON := $(shell command -v python3)
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
ARGS ?=
# One folder or file of tests/, as in `make test PART=lora`.
PART ?=

BIN := $(CURDIR)/.venv/bin
# The peers and linters live apart, so that `make test` shows that nothing depends on them.
DEV := $(CURDIR)/.venv-dev/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests/native benchmarks/native -name '*.cpp' -o -name '*.h')
EXTRAS := serve,plot,gguf,parquet
IN_PARALLEL = --numprocesses $(JOBS) --dist loadfile
export PATH := $(BIN):$(PATH)
export CMAKE_ARGS := $(CMAKE_FLAGS)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: demo test test-lowest compare lint test-native test-arm test-wheel asan tsan fuzz bench microbench wheel clean

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/test-installed
	$(BIN)/pytest -q -m "not compare" $(if $(PART),tests/$(PART),$(IN_PARALLEL)) $(ARGS)

# The same tests, on the oldest version of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q -m "not compare and not hub" $(IN_PARALLEL) tests/$(PART) $(ARGS)

# Against PyTorch, transformers, PEFT, LyCORIS, llama.cpp and lm-eval, and under MPI.
compare: .venv-dev/installed
	PATH="$(DEV):$$PATH" $(DEV)/pytest -q -m compare --no-skips tests/$(PART) $(ARGS)

lint: .venv-dev/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports
	$(DEV)/clang-format --dry-run --Werror $(CXX_FILES)
	$(call configure,lint,-DCMAKE_UNITY_BUILD=OFF -DBUDWOOD_TESTS=ON -DBUDWOOD_BENCHMARKS=ON $(WITH_PYTHON))
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 4 $(DEV)/clang-tidy --quiet -p build/lint

# $(call configure,FOLDER,OPTIONS) and $(call build,FOLDER,OPTIONS) work in build/FOLDER.
configure = $(BIN)/cmake -S . -B build/$1 -G Ninja --log-level=WARNING -DBUDWOOD_PYTHON=OFF $(CMAKE_FLAGS) $2
build = $(call configure,$1,$2) && $(BIN)/cmake --build build/$1 -- --quiet
WITH_PYTHON = -DBUDWOOD_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR=$$($(BIN)/pybind11-config --cmakedir)
# Runs a command once on each instruction set that this CPU has.
on_each_isa = for isa in $$($(BIN)/python -c 'from budwood._core import *; print(*available_isas())'); \
	do BUDWOOD_ISA=$$isa $1 || exit 1; done

test-native: .venv/installed
	$(call build,native,-DBUDWOOD_TESTS=ON)
	$(call on_each_isa,build/native/native_tests)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user. The Cortex-A53 has no dot product.
test-arm: .venv/tools
	$(call build,arm,-DBUDWOOD_TESTS=ON -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
	BUDWOOD_ISA=neon_dot qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a76 build/arm/native_tests
	qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a53 build/arm/native_tests

# The Python tests, on a core built with AddressSanitizer and UndefinedBehaviorSanitizer (GCC on Linux).
# Without libstdc++ preloaded too, the first C++ exception aborts.
ASAN_TESTS ?= tests/core tests/tensors tests/nn tests/optim tests/data tests/memory tests/models tests/generation
COMMA := ,
asan: .venv/test-installed
	$(call build,asan,-DBUDWOOD_TESTS=ON -DBUDWOOD_SANITIZE=address$(COMMA)undefined $(WITH_PYTHON))
	$(call on_each_isa,build/asan/native_tests)
	rm -rf build/asan/package && mkdir build/asan/package && cp -R python/budwood build/asan/package
	cp build/asan/_core.*.so build/asan/package/budwood
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=$(CURDIR)/build/asan/package \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q --capture=sys -m "not compare and not hub" $(ASAN_TESTS) $(ARGS)

# ThreadSanitizer cannot cope with the address randomisation of recent kernels.
tsan: .venv/tools
	$(call build,tsan,-DBUDWOOD_TESTS=ON -DBUDWOOD_SANITIZE=thread)
	setarch -R build/tsan/native_tests

fuzz: .venv/test-installed
	$(BIN)/pip install -q --group fuzz
	$(BIN)/python tests/fuzz/run.py $(ARGS)

# Generation and training beside the peers. docs/performance.md says where TEXT and DATA come from.
bench: .venv-dev/installed
	$(DEV)/pip install -q --group bench
	$(DEV)/python benchmarks/inference.py $(if $(TEXT),--text $(TEXT)) $(ARGS)
	$(DEV)/python benchmarks/footprint.py
	$(DEV)/python benchmarks/finetune.py $(if $(DATA),--data $(DATA))

# Needs Google Benchmark (Debian's libbenchmark-dev).
microbench: .venv/tools
	$(call build,microbench,-DBUDWOOD_BENCHMARKS=ON)
	build/microbench/microbenchmarks --benchmark_min_time=0.3 $(ARGS)

# An sdist, and a manylinux wheel with the core that the tests ran on, in dist/.
wheel: build/core/built
	$(call build_wheel,build/wheel)
	$(PYTHON) -m venv build/package && build/package/bin/pip install -qU pip
	build/package/bin/pip install -q --group package
	rm -rf dist && build/package/bin/python -m build --sdist
	PATH="$(CURDIR)/build/package/bin:$$PATH" auditwheel repair -w dist build/wheel/*.whl

test-wheel: wheel
	.ci/check_install dist/*.whl

clean:
	rm -rf .venv .venv-dev .venv-lowest build dist out python/budwood/*.so

.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -qU pip
	$(BIN)/pip install -q --group build
	touch $@

build_wheel = rm -rf $1 && $(BIN)/pip wheel -q --no-deps --no-build-isolation -Cbuild-dir=build/python -w $1 .

# The core is compiled once, and put beside the Python sources.
build/core/built: .venv/tools $(NATIVE)
	@echo "Building Budwood; the first time takes a minute or two."
	$(call build_wheel,build/core)
	$(BIN)/python -m zipfile --extract build/core/*.whl build/core
	mv build/core/budwood/_core.*.so python/budwood
	touch $@

# $(call install,BIN,EXTRAS AND GROUPS) installs the dependencies and the command. The package itself is imported
# from python/, so that a change to it needs no build.
install = $1/pip install -q --no-deps --force-reinstall build/core/*.whl && \
	$1/pip install -q "$$(echo build/core/*.whl)"$2 && \
	site=$$($1/python -c 'import site; print(site.getsitepackages()[0])') && \
	rm -rf "$$site/budwood" && echo "$(CURDIR)/python" > "$$site/budwood.pth"

.venv/installed: .venv/tools | build/core/built
	$(call install,$(BIN),)
	touch $@

.venv/test-installed: .venv/installed
	$(call install,$(BIN),'[$(EXTRAS)]' --group test)
	touch $@

.venv-lowest/installed: pyproject.toml | build/core/built
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install -qU pip
	$(PYTHON) .ci/lowest_versions.py > .venv-lowest/constraints.txt
	$(call install,.venv-lowest/bin,'[$(EXTRAS)]' --group test --constraint .venv-lowest/constraints.txt)
	touch $@

# llama.cpp is compiled as it installs. Over half of that is a library that its Python package never loads.
.venv-dev/peers: pyproject.toml
	$(PYTHON) -m venv .venv-dev
	$(DEV)/pip install -qU pip
	echo 'set(LLAMA_BUILD_COMMON OFF)' > .venv-dev/llama.cmake
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.venv-dev/llama.cmake" \
		$(DEV)/pip install -q --group test --group compare --group lint
	touch $@

.venv-dev/installed: .venv-dev/peers | build/core/built
	$(call install,$(DEV),'[$(EXTRAS)$(COMMA)mpi]')
	touch $@
