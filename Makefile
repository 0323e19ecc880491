PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, each child process of the tests would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test pytest round-trips fuzz lint format docs demo install-check

# Few of the libraries' modules are ever imported, and compiling them all would take minutes.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# The linters run beside the tests, and either can fail this target.
test: .venv/installed
	$(MAKE) --jobs 2 --keep-going --no-print-directory lint pytest

# Two workers share the cores, so idle threads must not spin. One that runs out of tests takes some of the other's.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

pytest: .venv/installed
	$(PYTEST)

# The tests, with every program that they make saved and read back.
round-trips: .venv/installed
	$(PYTEST) --round-trips

# The property tests, on many more seeds.
FUZZ_SEEDS ?= 300
fuzz: .venv/installed
	FUZZ_SEEDS=$(FUZZ_SEEDS) $(PYTEST) $$(git ls-files 'tests/*_properties.py') tests/dialects/quantum/test_methods.py

lint: .venv/installed
	$(BIN)/ruff check --output-format concise .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/installed
	$(BIN)/python -m scripts.api_reference

demo: .venv/installed
	$(BIN)/python examples/teleport.py
	$(BIN)/python examples/lih_energy.py

.PHONY: models
models: .venv/installed
	$(BIN)/python scripts/models.py

# DTYPE:N runs at most N samples of each entry; DTYPE alone runs them all.
DTYPES ?= float32 float64 int64 bool complex64 float16:2 bfloat16:2 uint8:2 int8:2 int32:2 complex128:2 \
	float64.grad:3 complex128.grad:2

.PHONY: conformance
conformance: .venv/installed
	$(BIN)/python -m scripts.conformance --dtypes $(DTYPES) --docs docs/operators.md

# These need real weights, and Inductor's C++ compiler.
.PHONY: generate compare-backends
generate: .venv/installed
	$(BIN)/python examples/torch_compile.py
	$(BIN)/python examples/torch_compile.py --model distilbert/distilgpt2

compare-backends: .venv/installed
	$(BIN)/python examples/graph_dumps.py "$$(mktemp -d)"

.venv-bench-%/installed: scripts/bench/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# Clifft needs Python 3.12.
PYTHON_3_12 ?= python3.12
.venv-bench-clifford/installed: PYTHON = $(PYTHON_3_12)

PEERS := $(patsubst scripts/bench/%.txt,.venv-bench-%/installed,$(wildcard scripts/bench/*.txt))

.PHONY: second-order
second-order: .venv/installed
	$(BIN)/python -m scripts.second_order

.PHONY: bench sweep scaling many-devices
bench: .venv/installed .venv-peers/installed $(PEERS)
	$(BIN)/python -m scripts.bench

sweep: .venv/installed $(PEERS)
	$(BIN)/python -m scripts.bench --sweep 4 8 11 14 18 22 26 --peers Catalyst "PennyLane lightning" Qulacs Aer

scaling: .venv/installed
	$(BIN)/python -m scripts.scaling

many-devices: .venv/installed
	$(BIN)/python -m scripts.many_devices

# Copy the folder to a machine with a GPU, and run `python check.py` there.
.PHONY: gpu-programs
gpu-programs: .venv/installed
	$(BIN)/python -m scripts.gpu.emit build/gpu

install-check: .venv/installed
	$(BIN)/python -m scripts.install_check

# Catalyst pins another JAX, and neither it nor Qiskit is needed to use the compiler.
.PHONY: interop qasm-corpus
.venv-catalyst/installed .venv-qiskit/installed .venv-peers/installed: .venv-%/installed: scripts/interop/requirements-%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --requirement $<
	touch $@

interop: .venv/installed .venv-catalyst/installed .venv-qiskit/installed .venv-peers/installed
	CATALYST_PYTHON=.venv-catalyst/bin/python QISKIT_PYTHON=.venv-qiskit/bin/python $(BIN)/pytest tests/dialects/quantum/interop
	.venv-peers/bin/pytest --numprocesses 2 tests/dialects/quantum/peers
	LONG_TESTS=1 $(BIN)/pytest --numprocesses 2 $$(git grep -l only_in_interop 'tests/*test_*.py')

qasm-corpus: .venv-peers/installed
	.venv-peers/bin/python -m scripts.interop.qasm_corpus $(or $(FOLDER),$(error name the folder: make $@ FOLDER=...))

.PHONY: classical op-speed ir-size
classical: .venv/installed
	$(BIN)/python -m scripts.classical

op-speed: .venv/installed
	$(BIN)/python -m scripts.op_speed

ir-size: .venv/installed
	$(BIN)/python -m scripts.ir_size
