"""Create a virtual environment that sees this Python's own packages: `venv_on_host.py FOLDER`.

A TPU or Neuron host comes with a torch that was built for its runtime, often in a virtual
environment of its own, which `--system-site-packages` would not see. A `.pth` file does. The
packages that must not change are listed in FOLDER/host-pins.txt, for pip's `--constraint`.
"""

import importlib.metadata
import re
import site
import sys
import venv
from pathlib import Path

KEPT = re.compile(r"torch|torch[-_](xla|neuronx)|torchvision|libtpu|libneuronxla|neuronx[-_]cc")


def main(folder: Path) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"explore needs Python 3.11 or later, and {sys.executable} is older.")
    if Path(sys.prefix).resolve() == folder.resolve():
        sys.exit(f"HOST_PYTHON is {folder}'s own Python. Name the host's, which has its torch.")
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    if "torch" not in installed:
        sys.exit(f"{sys.executable} has no torch. Activate the host's own environment first.")

    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    theirs = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    lines = [
        f"import site; site.addsitedir({path!r})\n" for path in theirs + site.getsitepackages()
    ]
    (packages / "host.pth").write_text("".join(lines))
    pins = [f"{name}=={version}\n" for name, version in installed.items() if KEPT.fullmatch(name)]
    (folder / "host-pins.txt").write_text("".join(pins))
    (folder / ".host-python").write_text(f"{sys.executable}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
