"""What `make` installs on each kind of host. The hosts are stand-ins, and nothing is downloaded."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from checkout import ROOT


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
    assert "'.[all,dev,cuda]'" in with_gpu and "/pytorch/d" in with_gpu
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
