# Needs only Python 3.11 or newer and make. Everything is installed under .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PROTOS := src/inferry/wire/protos

.PHONY: demo test test-fast test-integrations test-gpu faults fuzz lint docs format bench protos constraints clean bytecode

demo: .venv/.base  ## Train a pipeline, serve it, and score an untidy CSV file
	$(BIN)/python examples/homes/train.py
	$(BIN)/python examples/homes/demo.py

test: .venv/.dev bytecode  ## Run the tests
	$(BIN)/python -m pytest --ignore tests/integrations --ignore tests/gpu --numprocesses 3 --dist loadfile

test-fast: .venv/.dev  ## Run the test files that start no process and train no model
	$(BIN)/python -m pytest $$(grep -rl '^pytestmark = pytest.mark.in_process' tests) --numprocesses 2 --dist worksteal

test-integrations: .venv/.integrations bytecode  ## Run the tests that download models or Triton, or need Beam, Ray or other programs
	$(BIN)/python -m pytest tests/integrations --numprocesses 2 --dist loadfile

# It has an environment of its own, because onnxruntime-gpu cannot be installed beside onnxruntime.
test-gpu:  ## Check models on a CUDA GPU against the same models on the CPU
	test -x .venv-gpu/bin/python || $(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet --editable '.[hf]' hypothesis onnx onnxruntime-gpu psutil pytest pytest-timeout
	.venv-gpu/bin/python -m pytest tests/gpu

lint: .venv/.dev  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base  ## Build the manual in site/
	$(PIP) --group docs
	$(BIN)/mkdocs build

format: .venv/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

bench: .venv/.integrations bytecode  ## Measure Inferry beside other servers; see docs/benchmarks.md
	$(PIP) --group bench
	$(BIN)/python -m bench $(ARGS)

faults: .venv/.dev  ## Crash, hang, flood and stop a server under load; see docs/failures.md
	$(BIN)/python -m faults $(ARGS)

fuzz: .venv/.dev  ## Fuzz every parser written here
	$(PIP) --group fuzz
	$(BIN)/python -m fuzz $(ARGS)

protos: .venv/.dev  ## Compile the .proto files
	$(BIN)/python -m grpc_tools.protoc -I $(PROTOS) --include_imports --descriptor_set_out=$(PROTOS)/descriptors.binpb \
		$(sort $(notdir $(wildcard $(PROTOS)/*.proto)))

constraints: .venv/.integrations  ## Pin the versions that are installed now
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt

# As pip would for a wheel. Where Python may not write it by itself, every server and worker would compile the source.
bytecode: .venv/.base
	$(BIN)/python -m compileall -q src

clean:
	rm -rf .venv .venv-gpu

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	$(PIP) --editable '.[batch,sklearn]'
	touch $@

.venv/.dev: .venv/.base
	$(PIP) --editable '.[batch,catboost,clarifai,grpc,hf-onnx,lightgbm,media,onnx,otel,skops,storage,uv,xgboost-cpu]' --group dev
	@# It pins versions of requests and flatbuffers that no longer import.
	$(PIP) --no-deps graphpipe
	touch $@

.venv/.integrations: .venv/.dev
	$(PIP) --editable '.[beam,hf,mlflow,ray,torch]' --group integrations
	touch $@
