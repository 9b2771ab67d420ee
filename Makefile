PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PROJECT := {{cookiecutter.project_slug}}

.PHONY: bench demo test lint test-install test-slow test-slurm

# The template's dependencies are installed without the template itself, whose package would
# otherwise stand in for that of a generated project. cruft uses GitPython, whose latest releases
# refuse a Git older than 2.52.
$(VENV)/installed: $(PROJECT)/pyproject.toml $(PROJECT)/constraints.txt Makefile
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*p["dependencies"], *sum(p["optional-dependencies"].values(), []), sep="\n")' \
		< '$(PROJECT)/pyproject.toml' > $(VENV)/requirements.txt
	$(BIN)/pip install --quiet -c '$(PROJECT)/constraints.txt' -r $(VENV)/requirements.txt \
		cookiecutter cruft 'GitPython<3.2' hatchling ipykernel mlflow nbclient openpyxl \
		pycocotools pytest-xdist seqeval wandb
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
	$(BIN)/pip install --quiet -c '$(PROJECT)/constraints.txt' accelerate litdata trl
	$(BIN)/python benchmarks/training.py '$(DATA)'
	$(BIN)/python benchmarks/feeds.py '$(DATA)'
	$(BIN)/python benchmarks/commands.py '$(DATA)'
	$(BIN)/python benchmarks/scale.py

# Needs actionlint, and a Python 3.13 that uv finds or can fetch.
test-install: $(VENV)/installed
	$(BIN)/pip install --quiet uv
	$(BIN)/pytest -m install -n auto -v

# Installs Debian's SLURM, and runs a one-node cluster from a temporary folder. Needs root.
test-slurm: $(VENV)/installed
	command -v slurmctld || (apt-get update && apt-get install -y slurmctld slurmd slurm-client munge)
	$(BIN)/pytest -m slurm -v
