"""What every recipe prints, and what a run leaves as it found it."""

import io
import logging
import sys
import types
import warnings

import pytest
from tqdm import auto, tqdm

from mps_recipes._shared.run import Run


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(tmp_path):
    return Run("test", quick=True, device="cpu", out=tmp_path, seed=0)


def test_a_file_or_pipe_gets_the_steps_and_no_bars(run, capsys):
    with run, run.step("Train"):
        assert list(run.progress(range(3), "Ours")) == [0, 1, 2]
        # This is how scvi-tools makes its bar.
        with auto.tqdm(total=3, desc="A framework's", file=sys.stdout, disable=False) as bar:
            bar.update()
            bar.set_postfix(loss=1)
    assert capsys.readouterr() == ("\n== Train\n", "")


def test_a_file_gets_a_line_every_half_minute(run, capsys, monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("mps_recipes._shared.progress.time", clock)
    with run:
        for _ in run.progress(range(7), "Reading", unit="file"):
            clock.now += 10
        with run.progress(description="Training") as bar:
            bar.reset(total=4)
            bar.set_postfix(loss=0.5)
            clock.now += 40
            bar.update()
    first, second, third = capsys.readouterr().out.splitlines()
    assert first.startswith("Reading:  43% 3/7 [00:30<00:40")
    assert "6/7" in second
    assert third.startswith("Training:  25% 1/4")
    assert "loss=0.5" in third


def test_a_terminal_gets_one_bar_at_a_time(run, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with run:
        for _ in run.progress(range(2), "Outer"):
            assert list(tqdm(range(2), "Inner")) == [0, 1]
        list(tqdm(range(2), "Later"))
        list(tqdm(range(2), "Unwanted", disable=True))
    drawn = {name for name in ("Outer", "Inner", "Later", "Unwanted") if name in sys.stderr.getvalue()}
    assert drawn == {"Outer", "Later"}


def test_tips_are_hidden_and_warnings_are_not(run, caplog, recwarn):
    caplog.set_level("INFO")
    with run:
        logging.getLogger("a_framework").info("A tip.")
        logging.getLogger("mps_ports").warning("A fallback.")
        for module in ("lightning.pytorch.trainer", "pytorch_lightning.trainer", "anndata"):
            warnings.warn_explicit(f"From {module}.", UserWarning, "file.py", 1, module)
    assert caplog.messages == ["A fallback."]
    assert [str(warning.message) for warning in recwarn] == ["From anndata."]


def test_everything_is_restored_even_after_an_error(run):
    def global_settings():
        return logging.root.manager.disable, list(warnings.filters), vars(tqdm)["__init__"]

    before = global_settings()
    with pytest.raises(ZeroDivisionError), run:
        _ = 1 / 0
    assert global_settings() == before
