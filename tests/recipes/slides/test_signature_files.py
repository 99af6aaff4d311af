"""``signatures.csv`` reads back, also after another program has saved it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mps_recipes._shared.run import Run
from mps_recipes._shared.text import listed
from mps_recipes.slides import signature_files

VALUES = np.array([[0.25, 12.5], [3, 0], [1e-5, 1234.5]], "float32")
TABLE = pd.DataFrame(VALUES, pd.Index(["CD3E", "NA", "MS4A1"], object), pd.Index(["T, naïve", "B cell"], object))


def test_awkward_names_read_back_exactly(tmp_path):
    names = pd.Index(["=1+1", "'=a", "NA", "007", "two\nlines", "Жук"], object)
    signatures = pd.DataFrame(np.random.default_rng(0).gamma(0.1, 1, (6, 6)).astype("float32"), names, names)
    signature_files.write(Run("test", quick=True, device="cpu", out=tmp_path, seed=0), signatures)
    pd.testing.assert_frame_equal(signature_files.read(tmp_path / "signatures.csv"), signatures, check_exact=True)


@given(
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([0, 1, 2]),
    heading=st.sampled_from(["", "gene", False]),
)
def test_as_spreadsheets_and_r_save_it(tmp_path_factory, marks, encoding, ending, quoting, heading):
    path = tmp_path_factory.getbasetemp() / "signatures.csv"
    options = {"sep": marks[0], "decimal": marks[1], "lineterminator": ending, "quoting": quoting}
    TABLE.to_csv(path, encoding=encoding, index_label=heading, **options)
    pd.testing.assert_frame_equal(signature_files.read(path), TABLE)


def test_one_cell_type_as_r_saves_it(tmp_path):
    TABLE[["B cell"]].to_csv(tmp_path / "a.csv", index_label=False)
    pd.testing.assert_frame_equal(signature_files.read(tmp_path / "a.csv"), TABLE[["B cell"]])


def test_the_genes_may_be_in_another_column(tmp_path):
    TABLE.assign(gene=TABLE.index).to_csv(tmp_path / "a.csv", index=False)
    TABLE.reset_index().to_csv(tmp_path / "numbered.csv")
    pd.testing.assert_frame_equal(signature_files.read(tmp_path / "numbered.csv"), TABLE)
    pd.testing.assert_frame_equal(signature_files.read(tmp_path / "a.csv"), TABLE)


@pytest.mark.parametrize("heading", ["", "entrez_id"])
def test_the_genes_names_serve_though_numbers_come_first(tmp_path, heading):
    TABLE.reset_index(names="gene").set_axis([916, 3, 931]).to_csv(tmp_path / "a.csv", index_label=heading)
    pd.testing.assert_frame_equal(signature_files.read(tmp_path / "a.csv"), TABLE)


def test_small_values_are_not_taken_for_sums(tmp_path):
    (tmp_path / "a.csv").write_text(",B,T,NK\na,0.001,0.004,0\nb,0.002,0,0.005\n")
    assert list(signature_files.read(tmp_path / "a.csv")) == ["B", "T", "NK"]


@pytest.mark.parametrize("name", ["entrez_id", "Total", "Gene length", "symbol", "baseMean", "p_val_adj", "n_cells"])
def test_a_column_that_is_no_cell_type_is_left_out(tmp_path, capsys, name):
    table = TABLE.copy()
    table.insert(0, name, "abc" if name == "symbol" else [916, 3, 931])
    table.to_csv(tmp_path / "a.csv", index_label="gene")
    pd.testing.assert_frame_equal(signature_files.read(tmp_path / "a.csv"), TABLE)
    assert name in capsys.readouterr().out


@pytest.mark.parametrize("columns", ['gene,"T, naïve",B cell', "2-4"])
def test_the_user_can_list_the_columns(tmp_path, columns):
    TABLE.assign(All=TABLE.sum(axis=1)).reset_index(names="gene").set_axis([*"abc"]).to_csv(tmp_path / "a.csv")
    pd.testing.assert_frame_equal(signature_files.read(tmp_path / "a.csv", listed(columns)), TABLE)


@pytest.mark.parametrize("title", ["", "Signatures of 2 donors\n\n", "# by me, today, here\n"])
@pytest.mark.parametrize("cell_types", [["0", "1"], ["1", "2"], ["B", "007"], ["B"]])
@pytest.mark.parametrize("names", [TABLE.index, ["916", "3", "100287102"]])
def test_names_may_be_numbers(tmp_path, title, cell_types, names):
    table = pd.DataFrame(VALUES[:, : len(cell_types)], pd.Index(names, object), pd.Index(cell_types, object))
    (tmp_path / "a.csv").write_text(title + table.to_csv() + ",,\nMade in R\n")
    pd.testing.assert_frame_equal(signature_files.read(tmp_path / "a.csv"), table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must be text in UTF-8"),
        (TABLE.to_csv().encode("cp1252"), "CSV UTF-8"),
        (b",B,T\na,1,2\nb,,3\n", "line 3, B is empty"),
        (b",B,T\na,1,-2\nb,2,3\n", "line 2, T is -2"),
        (b",B,T\na,?,?\nb,2,3\nc,4,5\n", "line 2, B is '\\?'"),
        (b",B,T,All\na,1.5,2,3.5\nb,2,3,5\n", "'All' is the sum of the others.*--columns"),
        (b",B,T,All\na,1.5,2,1.75\nb,2,5,3.5\n", "'All' is the mean of the others.*--columns"),
        (b",B,T,NK\na,1.5,2,NA\nb,2,3,NA\n", "line 2, NK is 'NA'"),
        (b",code,B,T\na,916,1.5,2\nb,931,2,3.5\n", "'code' holds large whole numbers.*--columns"),
        (b",B,B\na,1,2\nb,2,3\n", "two columns for 'B'"),
        (b",B,T\na,0,2\nb,0,3\n", "all values of B are zero"),
        (b";B;T\na;1,234;2\nb;2;3\n", "1,234 may mark decimals or thousands"),
        (b";B;T\na;1,234;2.5\nb;2;3\n", "both commas and points"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        signature_files.read(tmp_path / "a.csv")
