"""The wording and the table that the topics share."""

import pytest

from explore import words
from explore.errors import InputError, one_of
from explore.results.tables import Cell, Table


def test_counts_and_lists():
    assert [words.plural(n, "op") for n in (0, 1, 1200)] == ["0 ops", "1 op", "1,200 ops"]
    assert [words.listed("abc"[:n]) for n in range(4)] == ["", "a", "a and b", "a, b and c"]
    assert [words.some("abc", most) for most in (2, 3)] == ["a, b and 1 more", "a, b, c"]


def test_an_unknown_name_gets_the_nearest_and_the_known_ones():
    one_of("op", "sum", {"sum": 1})
    with pytest.raises(InputError, match=r"Unknown op 'smu'. Did you mean 'sum'\? Known: sum, max"):
        one_of("op", "smu", ["sum", "max"])
    with pytest.raises(InputError, match=r"Unknown width '32'\. Known: 32, 64"):
        one_of("width", "32", [32, 64])


def test_a_table_keeps_text_as_text_and_says_what_it_left_out():
    table = Table(["<a>", "b"], [["<script>", Cell("bold", "<b>bold</b>")]] * 201)
    assert repr(table).splitlines()[:2] == ["<a>       b", "<script>  bold"]
    assert table.html().count("&lt;script&gt;") == table.html().count("<b>bold</b>") == 200
    assert "<a>" not in table.html()
    assert "The first 200 of 201 rows." in repr(table)
    assert "The first 200 of 201 rows." in table.html()
