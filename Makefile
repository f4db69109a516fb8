# Every target builds .venv/ first if it has to: with conda where there is one, else with venv.
# `make CONDA=` takes the second route anyway, and PYTHON= names its interpreter (3.11 to 3.13).
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(if $(shell command -v $(tool)),$(tool))))
PYTHON ?= python3
ARGS ?=
# On a TPU or Neuron host, HOST_PYTHON=python3 builds .venv/ on top of that Python's own packages,
# and leaves its torch alone. The choice is remembered until `make clean`.
HOST_PYTHON ?= $(shell cat .venv/.host-python 2>/dev/null)
# Not empty on a host with an NVIDIA GPU, which then gets the cuda extra. `make GPU=` leaves it out.
GPU ?= $(shell nvidia-smi --query-gpu=name --format=csv,noheader >/dev/null 2>&1 && echo yes)

RUN := .venv/bin/python -m
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)
CREATED := .venv/$(if $(HOST_PYTHON),.host-python,.created)
READY := .venv/.installed$(if $(GPU),-for-gpu)
PINS := $(if $(HOST_PYTHON),.venv/host-pins.txt,constraints.txt)
OWN_EXTRAS := all,dev
GPU_EXTRAS := xla,tvm,models,lab,cluster,dev,cuda
HOST_EXTRAS := tvm,coloring,models,lab,cluster,dev
EXTRAS := $(if $(HOST_PYTHON),$(HOST_EXTRAS),$(if $(GPU),$(GPU_EXTRAS),$(OWN_EXTRAS)))

.PHONY: reports lab test test-slow test-quick lint bench hardware-bundle lock clean git-filter

reports: $(READY)
	$(RUN) explore run --file reports/weekly.yaml $(ARGS)

# JUPYTER_PREFER_ENV_PATH puts this environment's kernel before any other that is called python3.
lab: $(READY)
	JUPYTER_CONFIG_PATH="$${JUPYTER_CONFIG_PATH:+$$JUPYTER_CONFIG_PATH:}$$PWD/tools/lab" \
		PATH="$$PWD/.venv/bin:$$PATH" JUPYTER_PREFER_ENV_PATH=1 $(RUN) jupyterlab \
		--LabApp.default_url=/lab/tree/notebooks/start_here.ipynb $(AS_ROOT) $(ARGS)

# Idle OpenMP threads would spin on the core that the other worker needs.
test: lint
	OMP_WAIT_POLICY=passive $(RUN) pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(READY)
	OMP_WAIT_POLICY=passive $(RUN) pytest -n 2 --dist worksteal -m slow $(ARGS)

test-quick: $(READY)
	OMP_WAIT_POLICY=passive $(RUN) pytest -n 2 --dist worksteal -m quick $(ARGS)

lint: $(READY)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/python .venv/bin/lint-imports

bench: $(READY)
	for script in benchmarks/*.py; do .venv/bin/python "$$script" || exit; done

hardware-bundle: $(READY)
	.venv/bin/python tools/hardware_bundle.py dist/hardware-bundle

lock: $(READY)
	$(RUN) uv pip compile --quiet --universal --python-version 3.11 --all-extras \
		--no-annotate --no-header --no-emit-package pip pyproject.toml --output-file constraints.txt $(ARGS)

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
	@# With a GPU, torch comes from pip, so that it shares one set of CUDA libraries with CuPy and JAX.
	mkdir -p dist && sed '$(if $(GPU),/pytorch/d)' environment.yml >dist/environment.yml
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
		$(CONDA) env create --quiet --prefix "$$PWD/.venv" --file dist/environment.yml
else
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("torch-xla needs Python 3.11 to 3.13, and this is " + sys.version.split()[0] + ". Name another: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
endif
	touch $@

.venv/.host-python: | git-filter
	$(HOST_PYTHON) tools/venv_on_host.py .venv

$(READY): $(CREATED) pyproject.toml constraints.txt
	$(RUN) pip install --quiet --constraint $(PINS) --editable '.[$(EXTRAS)]'
ifneq ($(GPU)$(HOST_PYTHON),)
	@# In a folder of its own, since CuPy for CUDA 12 would take nvcc's CUDA 13 headers for its own.
	$(RUN) pip install --quiet --constraint constraints.txt --upgrade --target .venv/nvcc \
		nvidia-cuda-nvcc nvidia-cuda-cccl
endif
	touch $@
