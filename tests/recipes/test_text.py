"""Users' names stay text in plots, drawings, file names and CSV, and two never become one."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from mps_recipes._shared.text import csv_text, drawing_font, file_names, from_csv_text, plot_text, require_names

AWKWARD = ["$a_b_c$", r"\$5", "two\nlines", "_first", "é ß", "Ωμέγα", "Жук", "=1+1", "T/NK", "T_NK", "100%"]
names = st.text("aAé/_.'=-$\\ (2)\n\u0301", max_size=6) | st.text(max_size=300)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_plots_draw_names_as_typed():
    axis = Figure().subplots()
    for name in AWKWARD:
        axis.plot([], label=plot_text(name))
    labels = axis.legend().get_texts()
    axis.figure.draw_without_rendering()
    drawn = [label._preprocess_math(label.get_text().lstrip("\N{ZERO WIDTH SPACE}")) for label in labels]
    assert drawn == [(name, False) for name in AWKWARD]


def test_a_name_that_is_not_unicode_is_refused():
    with pytest.raises(ValueError, match="not valid Unicode"):
        require_names([b"caf\xe9".decode(errors="surrogateescape")], "class")


def test_drawings_have_a_glyph_for_each_letter():
    letters = "éßΩλЖя\U0010ffff"  # No font has the last, which is drawn as a box.
    assert len({bytes(drawing_font(letter, 20).getmask(letter)) for letter in letters}) == len(letters)


@given(st.lists(names, max_size=8))
def test_file_names_are_allowed_and_never_the_same(given_names):
    results = file_names(given_names * 2)
    assert len({unicodedata.normalize("NFD", name).casefold() for name in results}) == 2 * len(given_names)
    for name in results:
        assert 0 < len(name.encode()) < 240
        assert not name.startswith(".")
        assert not set(name) & set("/\0\n")


def test_file_names_change_no_more_than_they_must():
    assert file_names(["T/NK", "T_NK", "T_NK (2)", "Жук"]) == ["T_NK", "T_NK (3)", "T_NK (2)", "Жук"]


@given(names)
def test_a_csv_cell_is_no_formula_and_reads_back(name):
    cell = csv_text(name)
    assert not cell.startswith(("=", "+", "-", "@"))
    assert from_csv_text(cell) == name


@pytest.mark.parametrize(("name", "message"), [("", "empty"), (" ", "empty"), ("a" * 1001, "limit is 1,000")])
def test_names_that_cannot_be_shown_are_refused(name, message):
    require_names(AWKWARD, "class")
    with pytest.raises(ValueError, match=message):
        require_names(["a", name], "class")
