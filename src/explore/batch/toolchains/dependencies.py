"""What the packages of a new environment need, and do not find in it or under it."""

import importlib.metadata
import platform
from collections.abc import Mapping, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from explore import packages
from explore.batch.toolchains.installers import InstallError
from explore.batch.toolchains.spec import TOOLCHAINS


def unmet(wanted: Mapping[str, Requirement], path: Sequence[str]) -> list[str]:
    """What to install next. `path` starts with the new environment's own folder.

    The dependencies of the main environment's packages are taken to be in order.
    """
    limits: dict[str, SpecifierSet] = {}
    lacking, linked, seen = set(), [], set()
    waiting = [("", requirement) for requirement in wanted.values()]
    for asker, requirement in waiting:
        name = packages.key(requirement.name)
        limits[name] = limits.get(name, SpecifierSet()) & requirement.specifier
        found = packages.find(name, path)
        if requirement.url and name not in wanted and not packages.find(name, path[:1]):
            linked.append(f"{name} @ {requirement.url}")
            continue
        if not found or not requirement.specifier.contains(found.version, prereleases=True):
            if asker and name in wanted and name not in lacking:
                raise InstallError(f"{asker} needs {requirement}, not {wanted[name]}.")
            lacking.add(name)
            continue
        is_new = packages.find(name, path[:1]) is not None
        if is_new and not _suits_this_python(
            python := found.metadata.json.get("requires_python", "")
        ):
            raise InstallError(f"{name} {found.version} requires Python {python}.")
        for extra in {*requirement.extras, *[""] * is_new}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = (_as_built(need, name, wanted) for need in _needs(found, extra))
                waiting += [(f"{name} {found.version}", need) for need in needs]
    return linked or [f"{name}{limits[name]}" for name in sorted(lacking)]


def _as_built(need: Requirement, package: str, wanted: Mapping[str, Requirement]) -> Requirement:
    """Pinned to its lower bound, if `package` was built against that and nobody chose another."""
    name = packages.key(need.name)
    tied = any(each.lead == package and name in each.built_against for each in TOOLCHAINS.values())
    bounds = [limit.version for limit in need.specifier if limit.operator == ">="]
    return Requirement(f"{name}=={bounds[0]}") if tied and bounds and name not in wanted else need


def _suits_this_python(required: object) -> bool:
    """uv asks this only of a wheel's tags and an index's listing, and not of its metadata."""
    try:
        return SpecifierSet(str(required)).contains(platform.python_version(), prereleases=True)
    except InvalidSpecifier:
        return True


def _needs(package: importlib.metadata.Distribution, extra: str) -> list[Requirement]:
    """With no extra, its own requirements; with one, those that the extra adds."""

    def applies(requirement: Requirement, extra: str) -> bool:
        return not requirement.marker or requirement.marker.evaluate({"extra": extra})

    declared = map(Requirement, package.requires or [])
    return [need for need in declared if applies(need, extra) and not (extra and applies(need, ""))]
