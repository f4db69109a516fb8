"""A small repository of its own, with this project's Makefile and notebooks."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def environment():
    """Without what would point git at another repository, or pass on an outer make's flags."""
    ours = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "MAKE", "JUPYTER"))}
    return ours | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def run(folder, *command):
    return subprocess.check_output(command, cwd=folder, env=environment(), text=True)


def make_checkout(folder):
    """Nothing is staged, and the filter is not on yet."""
    for name in ("notebooks", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns(".*"))
    for name in ("Makefile", ".gitattributes", "environment.yml"):
        shutil.copy(ROOT / name, folder)
    run(folder, "git", "init", "--quiet")
    return folder
