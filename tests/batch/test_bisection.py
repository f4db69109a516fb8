"""The search itself, against a walk through every release."""

import math

from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from explore import Result
from explore.batch.bisection import Search

GOOD = Result("kit/ops", {}, "kit", "cpu", "pass")


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 42))
def test_it_finds_what_a_walk_would_and_names_what_it_could_not_rule_out(runs, breaks_at):
    runs = [True, *runs]
    releases = [Version(f"1.{n}") for n in range(len(runs))]
    search, tried = Search("kit", releases), 0
    while release := search.next_to_try():
        tried += 1
        if not runs[release.minor]:
            search.learn(release, "it is broken")
        else:
            search.learn(release, [(GOOD, None)] * (release.minor >= breaks_at))

    first = next((r for r in releases if runs[r.minor] and r.minor >= breaks_at), None)
    assert search.first_different == first
    assert tried <= math.ceil(math.log2(len(runs))) + 1 + runs.count(False)
    assert ("No difference" in str(search)) == (not first and runs[-1])
    if first:
        is_certain = runs[first.minor - 1]
        assert is_certain != bool(search.undecided)
        assert releases[breaks_at] in (first, *search.undecided)
        assert is_certain != ("may have begun" in str(search))
