PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PROJECT := {{cookiecutter.project_slug}}
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python -c '$(PROJECT)/constraints.txt'

# uv does not compile what it installs, so each test's process would otherwise compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo gpu-bench gpu-check test lint test-hosts test-install test-slow test-slurm test-storage

# The template's dependencies are installed without the template itself, whose package would
# otherwise stand in for that of a generated project. cruft uses GitPython, whose latest releases
# refuse a Git older than 2.52.
$(VENV)/installed: $(PROJECT)/pyproject.toml $(PROJECT)/constraints.txt .python-version Makefile
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/python -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*p["dependencies"], *sum(p["optional-dependencies"].values(), []), sep="\n")' \
		< '$(PROJECT)/pyproject.toml' > $(VENV)/requirements.txt
	$(INSTALL) -r $(VENV)/requirements.txt \
		cookiecutter cruft 'GitPython<3.2' hatchling ipykernel kubernetes-validate mlflow nbclient openpyxl \
		pycocotools pytest-xdist sentence-transformers seqeval trl wandb
	touch $@

demo: $(VENV)/installed
	rm -rf build/demo
	$(BIN)/cookiecutter . --no-input --output-dir build project_name=demo tasks=image_classification
	cd build/demo && $(BIN)/python train.py +experiment=digits run_dir='$(CURDIR)/build/demo/outputs/digits'

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd '$(PROJECT)' && $(BIN)/mypy --cache-dir '$(CURDIR)/.mypy_cache/project'

test: lint
	$(BIN)/pytest -n auto --dist worksteal -q

test-slow: $(VENV)/installed
	$(BIN)/pytest -m slow -n auto --dist worksteal -q

# DATA holds the public sets that docs/results.md names, each in a folder of its name.
bench: $(VENV)/installed
	$(INSTALL) catboost lightgbm litdata polars segmentation-models-pytorch
	$(BIN)/python benchmarks/training.py '$(DATA)'
	$(BIN)/python benchmarks/feeds.py '$(DATA)'
	$(BIN)/python benchmarks/commands.py '$(DATA)'
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/streams.py '$(DATA)'
	$(BIN)/python benchmarks/sharding.py
	$(BIN)/python benchmarks/language_models.py '$(DATA)'
	$(BIN)/python benchmarks/tables.py '$(DATA)'
	$(BIN)/python benchmarks/serving.py '$(DATA)'
	$(BIN)/python benchmarks/other_tasks.py '$(DATA)'

# ARGS=--cpu rehearses these two without a GPU. On a machine that has the libraries and no network,
# run their last lines with its own Python.
gpu-check: $(VENV)/installed
	cd '$(PROJECT)' && $(BIN)/python -m tests.gpu_check --log '$(CURDIR)/build/gpu_check.log' $(ARGS)

gpu-bench: $(VENV)/installed
	$(INSTALL) liger-kernel
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# Needs actionlint, and a Python 3.12 that uv finds or can fetch.
test-install: $(VENV)/installed
	$(BIN)/pytest -m install -n auto -v

# Installs Debian's SLURM, and runs a one-node cluster from a temporary folder. Needs root.
test-slurm: $(VENV)/installed
	command -v slurmctld || (apt-get update && apt-get install -y slurmctld slurmd slurm-client munge)
	$(BIN)/pytest -m slurm -v

# Needs SeaweedFS's `weed` and `redis-server` on the PATH. conda-forge has both.
test-storage: $(VENV)/installed
	$(BIN)/pytest -m storage -v

# Needs `weed`, iproute2 and root, to make network namespaces.
test-hosts: $(VENV)/installed
	$(BIN)/pytest -m hosts -v
