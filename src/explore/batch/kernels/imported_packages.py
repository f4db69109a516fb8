"""Which copy of each package a kernel imported: noted in the kernel, and read by the runner.

A notebook can put a build of its own on `sys.path`, or run `%pip install`, so the runner's own
list of packages may not be what ran.
"""

import contextlib
import importlib.metadata
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from explore import packages


def note() -> dict[str, Any]:
    """In the kernel: what is imported, found without triggering any lazy module."""
    modules = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in sys.stdlib_module_names:
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                fields = object.__getattribute__(module, "__dict__")
                file, version = Path(fields["__file__"]).absolute(), fields.get("__version__")
                folder = file.parents[file.stem == "__init__"]
                modules[name] = (str(folder), version if isinstance(version, str) else None)
    search = [str(Path(entry).absolute()) for entry in sys.path if isinstance(entry, str)]
    return {"path": search, "modules": modules}


def versions(facts: Mapping[str, Any], at_start: Mapping[str, str]) -> dict[str, str]:
    """Every package's version: of the copy that was imported, or else of the first on the path."""
    found = packages.versions(facts["path"])
    stocked = [folder for folder in facts["path"] if packages.in_folder(folder)]
    for module, (folder, declared) in facts["modules"].items():
        name, beside = packages.key(module), packages.in_folder(folder)
        if name in beside:
            replaced = declared and at_start.get(name, beside[name]) != beside[name]
            found[name] = declared if replaced else beside[name]
        elif not beside:  # a source tree, which may hide an installed package
            for hidden in _providers(module, stocked):
                found[hidden] = f"{declared or 'unknown'} (from {folder})"
    return found


def _providers(module: str, folders: list[str]) -> set[str]:
    tops = (module, f"{module}.py")
    holding = [folder for folder in folders if any(Path(folder, top).exists() for top in tops)]
    return {
        packages.key(package.name)
        for package in importlib.metadata.distributions(path=holding)
        if any(file.parts[0] in tops for file in package.files or [])
    }
