"""`make hardware-bundle`: a folder that checks a GPU host with no network and no installation."""

import shutil
import sys
from pathlib import Path

from explore.topics import allreduce

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = """\
#!/bin/sh
# Checks every accelerator path of this host within nine minutes, and writes one file for
# `explore run --include`. Usage: sh run.sh [FILE] [more options of python -m explore.hardware]
here=$(cd "$(dirname "$0")" && pwd)
file=${1:-hardware.json}
[ $# -eq 0 ] || shift
PYTHONPATH="$here/src:$here/specimens${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" \\
  -m explore.hardware "$file" --kernels "$here/kernels" --also on_device --budget 520 "$@"
"""


def write(folder: Path, kernels: list[allreduce.Kernel]) -> None:
    if folder.exists() and any(folder.iterdir()) and not (folder / "run.sh").exists():
        sys.exit(f"{folder} holds something other than a bundle. Name a new folder.")
    for part in ("src", "specimens", "kernels"):  # results that were saved beside them stay
        shutil.rmtree(folder / part, ignore_errors=True)
    left_out = shutil.ignore_patterns("__pycache__", "test_*", "conftest.py")
    shutil.copytree(ROOT / "src/explore", folder / "src/explore", ignore=left_out)
    shutil.copytree(ROOT / "tests/cuda", folder / "specimens", ignore=left_out)
    allreduce.save(kernels, folder / "kernels")
    (folder / "run.sh").write_text(SCRIPT)
    (folder / "run.sh").chmod(0o755)
    size = sum(file.stat().st_size for file in folder.rglob("*"))
    print(f"Wrote {folder} ({size / 2**20:.1f} MiB). Copy it to the host, and run: sh run.sh")


if __name__ == "__main__":
    write(Path(sys.argv[1]), allreduce.generate_all(targets=("cuda", "opencl")))
