# Every target builds .venv/ first if it has to: with conda where there is one, else with venv.
# `make CONDA=` takes the second route anyway, and PYTHON= names its interpreter (3.11 to 3.13).
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(if $(shell command -v $(tool)),$(tool))))
PYTHON ?= python3
ARGS ?=

RUN := .venv/bin/python -m
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)
READY := .venv/.installed

.PHONY: reports lab test lint bench lock clean git-filter

reports: $(READY)
	$(RUN) explore run --file reports/weekly.yaml $(ARGS)

# The variable puts this environment's kernel before any other that is called python3.
lab: $(READY)
	PATH="$$PWD/.venv/bin:$$PATH" JUPYTER_PREFER_ENV_PATH=1 $(RUN) jupyterlab \
		--LabApp.default_url=/lab/tree/notebooks/start_here.ipynb $(AS_ROOT) $(ARGS)

# Idle OpenMP threads would spin on the core that the other worker needs.
test: lint
	OMP_WAIT_POLICY=passive $(RUN) pytest -n 2 --dist worksteal $(ARGS)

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

# Keeps notebooks' outputs out of git; see .gitattributes. Outside a clone there is nothing to do.
git-filter:
	@[ ! -e .git ] || { \
		git config --local filter.strip-outputs.clean \
			'"$$(command -v .venv/bin/python || echo python3)" -I tools/strip_outputs.py' && \
		git config --local filter.strip-outputs.smudge cat && \
		git config --local filter.strip-outputs.required true; \
	} || echo "git could not be set up to leave out notebooks' outputs" >&2

.venv/.created: environment.yml | git-filter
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
