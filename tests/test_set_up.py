"""What `make` installs on each kind of host. The hosts are stand-ins, and nothing is downloaded."""

import os
import runpy
import shutil
import subprocess
import sys
import venv

import pytest
from checkout import ROOT

from explore import Results
from explore.topics import allreduce


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "environment.yml", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    return tmp_path


def planned(clone, *variables, nvidia_smi="exit 9"):
    """The commands that `make reports` would run."""
    (clone / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (clone / "nvidia-smi").chmod(0o755)
    command = ["make", "--dry-run", "reports", "CONDA=conda", *variables]
    return subprocess.check_output(
        command, cwd=clone, env={"PATH": f"{clone}:{os.defpath}"}, text=True
    )


@pytest.mark.quick
def test_only_a_host_with_a_gpu_gets_the_cuda_extra_and_pips_torch(clone):
    with_gpu = planned(clone, nvidia_smi="echo NVIDIA H100")
    assert ",dev,cuda]'" in with_gpu and "/pytorch/d" in with_gpu
    assert "--target .venv/nvcc" in with_gpu and "[all" not in with_gpu
    for without in (planned(clone), planned(clone, "GPU=", nvidia_smi="echo NVIDIA H100")):
        assert "'.[all,dev]'" in without and "/pytorch/d" not in without


def test_a_hosts_own_torch_is_seen_and_pinned(clone):
    """The host's packages are in a virtual environment, as on AWS's Neuron images."""
    venv.create(clone / "theirs", symlinks=True)
    (packages,) = (clone / "theirs").glob("lib/python*/site-packages")
    build = [clone / "theirs/bin/python", "tools/venv_on_host.py", ".venv"]
    bare = {"PATH": os.defpath}
    refused = subprocess.run(build, cwd=clone, env=bare, capture_output=True, text=True)
    assert "has no torch" in refused.stderr

    for name in ("torch", "torch_neuronx", "rich"):
        (packages / f"{name}-2.8.0.dist-info").mkdir()
        (packages / f"{name}-2.8.0.dist-info/METADATA").write_text(
            f"Name: {name}\nVersion: 2.8.0\n"
        )
    assert "venv_on_host.py" in planned(clone, f"HOST_PYTHON={sys.executable}")
    subprocess.run(build, cwd=clone, env=bare, check=True)
    pins = (clone / ".venv/host-pins.txt").read_text().split()
    assert sorted(pins) == ["torch==2.8.0", "torch_neuronx==2.8.0"]
    install = [clone / ".venv/bin/python", "-m", "pip", "install", "--no-index", "torch"]
    assert "already satisfied" in subprocess.check_output(install, env=bare, text=True)
    later = planned(clone)  # the variable is remembered
    assert "host-pins.txt" in later and "all," not in later and "rm -rf" not in later


@pytest.mark.needs("tvm")
def test_the_bundle_runs_outside_the_checkout_and_keeps_to_its_budget(tmp_path):
    write = runpy.run_path(str(ROOT / "tools/hardware_bundle.py"))["write"]
    write(tmp_path / "my bundle", [allreduce.generate((1, 1, 48), "sum", "cuda")])
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 60 * 2**20
    (tmp_path / "hangs.py").write_text(
        "import time, explore\n"
        "def checks():\n"
        "    yield explore.Result('own/first', {}, explore.__file__, 'none', 'skipped')\n"
        "    time.sleep(600)\n"
    )
    script = (tmp_path / "my bundle/run.sh").read_text()
    # The specimens have tests of their own, and compiling them again would take a while.
    (tmp_path / "my bundle/run.sh").write_text(script.replace("--also on_device", "--also hangs"))
    done = subprocess.run(
        ["sh", "my bundle/run.sh", "gpu.json", "--topic", "coloring", "--budget", "8"],
        cwd=tmp_path,
        env={"PATH": os.defpath, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    *coloring, first, stopped = Results.load(tmp_path / "gpu.json")
    assert {result.detail[:22] for result in coloring} == {"There is no NVIDIA GPU"}
    assert first.backend.startswith(str(tmp_path / "my bundle/src"))
    assert (stopped.verdict, done.returncode) == ("timeout", 1)
    assert (tmp_path / "my bundle/specimens/on_device.py").exists()
