"""The text that Apple's compiler gets, and what becomes of its messages."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import HEADER
from mps_ops.runtime import Library
from mps_ops.runtime.metal import MetalProgram
from mps_ops.runtime.source import as_ascii

FOREIGN = f"""\ufeff{HEADER}// 3 × 3 ± 🙂\u2028\x85 is all one line.
kernel void halve(device float* x, constant float& λ) {{
  const float β =\xa00.5f;
  x[0] *= β * λ;
}}
"""


@pytest.fixture
def metal(mps):
    if mps.type != "mps":
        pytest.skip("needs compile_shader")
    return mps


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_becomes_ascii_line_for_line(text):
    lines = as_ascii(text).encode("ascii").decode().split("\n")
    assert "\0" not in "".join(lines)
    for before, after in zip(text.split("\n"), lines, strict=True):
        assert after == before or not before.isascii() or "\0" in before


def test_a_users_file_may_hold_any_character(metal, tmp_path):
    file, x = tmp_path / "größe.metal", torch.ones(1, device=metal)
    file.write_text(FOREIGN, encoding="utf-8")
    Library.from_files(file).launch("halve", x, 3.0, threads=1, group=1)
    assert x.item() == 1.5

    file.write_text(FOREIGN.replace("β * λ", "β * missing"), encoding="utf-8")
    with pytest.raises(SyntaxError, match=r"größe\.metal:6 \| x\[0\] \*= β \* missing;"):
        Library.from_files(file).launch("halve", x, 3.0, threads=1, group=1)


@pytest.mark.parametrize(
    ("kind", "start"), [(SyntaxError, ""), (RuntimeError, "Failed to create metal library, error: ")]
)
def test_a_message_in_apples_form_is_kept_and_followed_by_its_lines(monkeypatch, kind, start):
    message = f"{start}program_source:1:5: warning: unused\nmetal_math:2:1: note: here\nb.metal:2:3: error: no"

    def refuse(source):
        raise kind(message)

    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    with pytest.raises(SyntaxError) as caught:
        MetalProgram('first\n#line 1 "a.metal"\na1\na2\n#line 1 "b.metal"\nb1\n  b2\n')
    assert message in str(caught.value)
    quoted = str(caught.value).removeprefix(message).split("\n")[1:]
    assert sorted(quoted) == ["b.metal:2 | b2", "source.metal:1 | first"]


def test_a_kernel_that_fits_no_pipeline_is_named_with_its_line(metal):
    body = "threadgroup float many[9000]; many[int(x[0])] = x[1]; x[0] = many[int(x[2])];"
    library = Library(f"{HEADER}kernel void greedy(device float* x) {{\n{body} }}")
    with pytest.raises(RuntimeError, match=r"source\.metal:3 \| kernel void greedy"):
        library.launch("greedy", torch.zeros(3, device=metal), threads=1, group=1)
