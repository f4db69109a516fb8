import importlib.metadata
import subprocess

import pytest

from explore import host, packages
from explore.errors import InputError
from explore.files import write_atomically


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty file system and PATH, into which a test puts the signs of a device."""
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    monkeypatch.setattr(host.sys, "platform", "linux")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    host.devices.cache_clear()
    yield tmp_path
    host.devices.cache_clear()


def add_gpu(root, script="echo 'NVIDIA H100'"):
    (root / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (root / "nvidia-smi").chmod(0o755)


def add_pci(root, device):
    slot = root / "sys/bus/pci/devices" / device
    slot.mkdir(parents=True)
    (slot / "vendor").write_text("0x1ae0\n")
    (slot / "device").write_text(f"{device}\n")


def test_auto_picks_the_best_that_the_caller_can_use(machine):
    add_gpu(machine)
    (machine / "dev").mkdir()
    (machine / "dev/neuron0").touch()
    assert host.devices()["cuda"] == "NVIDIA H100"
    assert host.pick_device() == "cuda"
    assert host.pick_device(among=("tpu", "neuron", "cpu")) == "neuron"
    assert host.pick_device(" CPU") == "cpu"
    with pytest.raises(InputError, match="runs on tpu, cpu, not on cuda"):
        host.pick_device("cuda", among=("tpu", "cpu"))


def test_an_absent_device_is_an_error_that_lists_those_present(machine):
    add_pci(machine, "0x0063")
    with pytest.raises(InputError, match=r"no cuda device.*Present: tpu, cpu"):
        host.pick_device("cuda")
    with pytest.raises(InputError, match="Did you mean 'neuron'"):
        host.pick_device("nueron")


def test_a_network_card_and_a_broken_driver_are_not_devices(machine):
    add_pci(machine, "0x0042")
    add_gpu(machine, "echo 'could not reach the driver'; exit 9")
    assert list(host.devices()) == ["cpu"]


def test_a_hidden_gpu_is_absent(machine, monkeypatch):
    add_gpu(machine)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert host.pick_device() == "cpu"


def test_auto_follows_the_runners_choice(machine, monkeypatch):
    add_gpu(machine)
    monkeypatch.setenv("EXPLORE_DEVICE", "cpu")
    assert host.pick_device() == "cpu"


def test_versions_are_of_the_copy_that_is_imported(tmp_path, monkeypatch):
    info = tmp_path / "Jinja2-99.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: Jinja2\nVersion: 99.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert packages.versions()["jinja2"] == importlib.metadata.version("jinja2") == "99.0"


def test_git_commit_says_when_the_tree_differs(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    assert host.git_commit(tmp_path) is None
    git("init", "-q")
    (tmp_path / "a").write_text("1")
    git("add", "a")
    git("commit", "-qm", "first")
    assert host.git_commit(tmp_path) == git("rev-parse", "HEAD")
    (tmp_path / "a").write_text("2")
    assert host.git_commit(tmp_path) == git("rev-parse", "HEAD") + "-dirty"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "run.json", "old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "run.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
