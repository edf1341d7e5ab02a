# Each target creates the environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4
SOURCES := pyproject.toml CMakeLists.txt $(shell find jaxopt_suite/_kernels/csrc -type f)

.PHONY: demo test test-devices fuzz download oracles bench-oracles lint examples claims bench bench-wide docs sanitize no-compiler installs colab lowest newest cuda test-gpu clean

demo: $(VENV)/has-examples
	$(BIN)/python examples/quickstart.py $(if $(INSTANCE),--data "$(INSTANCE)")

# ONLY narrows a target: make test ONLY=tests/dp, make bench ONLY=dp.
test: $(VENV)/has-test
	$(PYTEST) $(ONLY)

# Sharding over four CPU devices, and all that a CPU can check for a GPU or a TPU.
test-devices: $(VENV)/has-test
	$(PYTEST) -m devices $(ONLY)

# Random problems with known answers: make fuzz ONLY=solve_qp FUZZ="--count 10000 --seed 1".
fuzz: $(VENV)/has-test
	$(BIN)/python -m tests.fuzz $(ONLY) $(FUZZ)

# Fetches 1.3 GB of public models once. With no network, the tests skip.
download: $(VENV)/has-test
	$(BIN)/python -m pytest -m download tests/pretrained tests/editing

# Beside transformers, peft and diffusers, in an environment of their own, without kernels.
oracles: .venv-oracles/has-oracles
	.venv-oracles/bin/python -m pytest -m oracles tests/oracles

bench-oracles: .venv-oracles/has-oracles
	.venv-oracles/bin/python -m benchmarks rl_dpo

.venv-oracles/has-oracles: pyproject.toml
	$(PYTHON) -m venv $(@D)
	CXX=false $(@D)/bin/python -m pip install -q --no-compile ".[oracles]"
	touch $@

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

examples: $(VENV)/has-dev
	$(PYTEST) -m examples tests/test_examples.py
	PATH="$(abspath $(BIN)):$$PATH" JAXOPT_SUITE_QUICK=1 $(PYTEST) --nbmake notebooks

claims: $(VENV)/has-dev
	$(BIN)/python -m pytest -m claims -s --timeout 3600 tests/claims/$(ONLY)

# pinet-hcnn asks for PyTorch and more, which its layer does not use.
bench: $(VENV)/has-dev
	$(BIN)/python -m pip install -q --no-deps pinet-hcnn==0.2.0 beartype
	$(BIN)/python -m benchmarks $(ONLY)

bench-wide: $(VENV)/has-dev
	$(BIN)/python -m benchmarks.wide $(ONLY)

docs: $(VENV)/has-dev
	$(BIN)/sphinx-build -q -E -W --keep-going docs build/docs

# The kernels' tests under AddressSanitizer and UBSan; needs GCC on Linux. Python is not
# built with them, so their run time is preloaded, and its own leaks are not reported.
sanitize: $(VENV)/has-test
	$(BIN)/python -m pip install -q --upgrade --no-deps --target build/sanitize . \
	    -Ccmake.define.JAXOPT_SUITE_SANITIZE=ON -Ccmake.define.JAXOPT_SUITE_CUDA=OFF \
	    -Cinstall.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 \
	JAXOPT_SUITE_KERNELS=$(abspath build/sanitize/jaxopt_suite/_kernels/libkernels.so) \
	    $(PYTEST) --capture=sys tests/kernels

no-compiler: $(VENV)/has-test
	rm -rf build/no-compiler
	CXX=false $(BIN)/python -m pip install -q --no-deps --target build/no-compiler .
	test -f build/no-compiler/jaxopt_suite/dp/_split.py
	test ! -e build/no-compiler/jaxopt_suite/_kernels/libkernels.so

# A wheel from the sdist, a git URL and no compiler: the quickstart in each.
installs:
	PYTHON=$(PYTHON) bash .ci/installs

# The notebooks in a copy of Colab's environment: make colab ONLY=safe_control.
colab:
	bash .ci/colab $(ONLY)

# A smoke test on the lowest versions that pyproject.toml allows.
lowest: $(VENV)/has-test
	PYTHON=$(abspath $(BIN))/python bash .ci/lowest

# The whole suite on the newest jax, for which PYTHON must be 3.12 or later. gymnax asks for
# an older one, so pip reports a conflict; only examples use it.
newest:
	$(MAKE) .venv-newest/has-test VENV=.venv-newest
	.venv-newest/bin/python -m pip install -q --upgrade jax
	$(MAKE) test VENV=.venv-newest

# All that can be checked of the CUDA kernels without a GPU: they compile, and the script
# of test-gpu passes on their replay.
cuda: $(VENV)/has-test
	PYTHON=$(abspath $(BIN))/python bash .ci/cuda
	$(BIN)/python -m benchmarks.cuda_kernels --replay

# Installs nothing, so it needs no network. It needs CMake and nvcc, and PYTHON must have
# the package's dependencies with a jax for CUDA, and pytest, its plug-ins and chex.
test-gpu:
	PYTHON=$(PYTHON) bash .ci/gpu

clean:
	rm -rf build outputs $(VENV) .venv-oracles

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-examples $(VENV)/has-test $(VENV)/has-dev: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$(subst has-,,$(@F))]"
	@# Each of these extras includes the one before it.
	@for extra in examples test dev; do \
	    touch $(VENV)/has-$$extra; [ has-$$extra != $(@F) ] || break; done
