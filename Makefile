# Every target builds .venv/ first if it has to: with conda where there is one, else with venv.
# `make CONDA=` takes the second route anyway, and PYTHON= names its interpreter (3.11 to 3.13).
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(if $(shell command -v $(tool)),$(tool))))
PYTHON ?= python3
ARGS ?=

RUN := .venv/bin/python -m
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)
READY := .venv/.installed

.PHONY: reports lab test lint bench lock clean

reports: $(READY)
	$(RUN) explore run --file reports/weekly.yaml $(ARGS)

lab: $(READY)
	PATH="$$PWD/.venv/bin:$$PATH" $(RUN) jupyterlab notebooks $(AS_ROOT) $(ARGS)

test: lint
	$(RUN) pytest -n 2 $(ARGS)

lint: $(READY)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/python .venv/bin/lint-imports

bench: $(READY)
	for script in benchmarks/*.py; do .venv/bin/python "$$script" || exit; done

lock: $(READY)
	$(RUN) uv pip compile --quiet --universal --python-version 3.11 --all-extras \
		--no-annotate --no-header pyproject.toml --output-file constraints.txt $(ARGS)

clean:
	rm -rf .venv

.venv/.created: environment.yml
	rm -rf .venv
ifneq ($(CONDA),)
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
		$(CONDA) env create --quiet --prefix "$$PWD/.venv" --file environment.yml
else
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("torch-xla needs Python 3.11 to 3.13, and this is " + sys.version.split()[0] + ". Name another: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
endif
	touch $@

$(READY): .venv/.created pyproject.toml constraints.txt
	$(RUN) pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@
