PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
CONDA_TOOLS := kustomize docker-compose kubernetes-server kubernetes-client kubernetes-helm etcd
CONDA_MISSING = $(strip $(foreach name,$(CONDA_TOOLS),$(if $(wildcard .tools/conda/conda-meta/$(name)-[0-9]*),,$(name))))
CONDA_ADD = micromamba $(if $(wildcard .tools/conda/conda-meta),install,create) -qy -p .tools/conda -c conda-forge

FLOORS = $(shell grep -oE '(click|googleapis|msgspec|numpy|nvidia|opentelemetry|prometheus|requests|rich|wrapt)[a-z-]*>=[0-9.]+' pyproject.toml | tr '>' =)
# The tests that need only Python. Most wait on other processes, so more workers than cores pay.
QUICK := -n 6 --dist worksteal -m "not full"
# Makes a virtual environment anew, and installs in it what follows the call.
fresh = $(PYTHON) -m venv --clear $(1) && $(1)/bin/pip install -q "pip>=25.1" && $(1)/bin/pip install -q

.PHONY: demo test test-all test-core test-gpu test-lowest-torch test-newest-torch test-newest-jax test-collector lint bench soak generate tools

demo: .venv/.demo  ## Run the demo, for example with ARGS="--ranks 4"
	$(BIN)/trainstat demo $(ARGS)

test: .venv/.test  ## Run the tests that need only Python
	$(BIN)/pytest $(QUICK) $(ARGS)

test-all: .venv/.dev tools  ## Run every test
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

# `make test` on another interpreter, for example PYTHON=python3.13. With LOWEST=1, each
# dependency is at the lowest version that pyproject.toml allows.
test-core:
	$(call fresh,.venv-core) -e . --group test $(if $(LOWEST),$(FLOORS))
	.venv-core/bin/pytest $(QUICK) $(ARGS)

# The simulator's scenarios on real GPUs, of which most need three. It installs nothing: PYTHON must
# have a CUDA build of PyTorch, Accelerate and the `test` group.
test-gpu:
	TEST_DEVICE=cuda PYTHONPATH=src $(PYTHON) -m pytest tests/device $(ARGS)

# The unmodified programs that need only PyTorch, on its lowest declared version.
test-lowest-torch:
	$(call fresh,.venv-torch) -e . --group test "numpy<2" $(shell grep -oE 'torch>=[0-9.]+' pyproject.toml | tr '>' =)
	.venv-torch/bin/pytest $(addprefix tests/integrations/,test_automatic.py test_unchanged.py torch/test_finder.py torch/test_losses.py torch/test_usual_steps.py) -k "core or not test_automatic" $(ARGS)

# The integrations' tests, on the newest PyTorch that pip finds.
test-newest-torch:
	$(call fresh,.venv-torch) -e ".[demo,lightning,transformers]" --group test peft
	.venv-torch/bin/pytest -n 3 --dist worksteal tests/integrations --ignore tests/integrations/jax $(ARGS)

# JAX's tests on its newest release, which needs a new Python, for example PYTHON=python3.13.
test-newest-jax:
	$(call fresh,.venv-jax) -e ".[jax]" --group test flax optax orbax-checkpoint
	.venv-jax/bin/pytest -n 2 tests/integrations/jax -k "not dataloader" $(ARGS)

# The first run builds an OpenTelemetry Collector, which takes a few minutes.
test-collector: .venv/.dev tools .tools/usr/bin/otelcol
	$(BIN)/pytest tests/deploy/test_collector.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.dev tools
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev tools  ## Five minutes of faults against each of two jobs
	SOAK_SECONDS=$${SOAK_SECONDS:-300} $(BIN)/pytest -s --timeout=0 tests/test_soak.py

generate: .venv/.dev  ## Rewrite the metrics page, the dashboards, the PrometheusRule and the chart's files
	$(BIN)/python -m scripts.metrics_page
	$(BIN)/python grafana/generate.py
	$(BIN)/python deploy/generate.py

# Tests that need a program which cannot be had here skip, and say which.
tools:
	-scripts/fetch-tools .tools
	-scripts/fetch-tools .tools/sid sid promtool
	-$(if $(CONDA_MISSING),$(CONDA_ADD) $(CONDA_MISSING))

.tools/usr/bin/otelcol: scripts/collector.go
	scripts/build-collector .tools

.venv/.pip:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q "pip>=25.1"
	touch $@

.venv/.demo: pyproject.toml | .venv/.pip
	$(BIN)/pip install -q -e ".[demo]"
	touch $@

.venv/.test: pyproject.toml | .venv/.pip
	$(BIN)/pip install -q -e . --group test
	touch $@

.venv/.dev: pyproject.toml | .venv/.pip
	$(BIN)/pip install -q -e ".[demo,grpc,jax,lightning,transformers]" --group dev
	touch $@
