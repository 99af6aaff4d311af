"""No result replaces an input, nothing in a folder is skipped without a word, and checkpoints are never lost."""

import contextlib
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

from mps_recipes._shared import folders
from mps_recipes._shared.checkpoints import Checkpoints, require_same
from mps_recipes._shared.limits import require_memory
from mps_recipes._shared.run import Run


def start(out, inputs=(), outputs=()):
    return Run("test", quick=True, device="cpu", out=out, seed=0, inputs=inputs, outputs=outputs)


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def listed(run, folder):
    return [str(path.relative_to(folder)) for path in run.files_in(folder, lambda path: path.suffix == ".png", "a PNG")]


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("given", ["data/a.png", "data"])
@pytest.mark.parametrize("output", ["plot.png", "drawings/deep/a.png"])
def test_an_output_that_is_a_link_to_an_input_is_refused_at_the_start(tmp_path, link, given, output):
    make(tmp_path, "data/a.png", "out/drawings/deep/b.png")
    link(tmp_path / "out" / output, tmp_path / "data/a.png")
    with pytest.raises(ValueError, match=r"would replace its input .*data/a\.png"):
        start(tmp_path / "out", [None, tmp_path / given], ["*.png", "drawings"])


@pytest.mark.parametrize("given", ["out/plot.png", "alias/plot.png", "link.png", "data", "out/drawings"])
def test_an_input_among_the_outputs_is_refused_at_the_start(tmp_path, given):
    make(tmp_path, "out/plot.png", "out/drawings/a.png", "data/b.png")
    (tmp_path / "alias").symlink_to("out")
    for name in ("link.png", "data/link.png"):
        (tmp_path / name).symlink_to(tmp_path / "out/plot.png")
    with pytest.raises(ValueError, match="Choose another --out"):
        start(tmp_path / "out", [tmp_path / given], ["plot.png", "drawings"])


def test_each_write_is_checked_again(tmp_path):
    make(tmp_path, "a.png")
    run = start(tmp_path, [tmp_path / "a.png"])
    with pytest.raises(ValueError, match="would replace"), run.file("a.png"):
        pytest.fail("The work was started.")
    with run.file("deep/a.png") as path:
        path.write_text("result")
    assert [(tmp_path / name).read_text() for name in ("a.png", "deep/a.png")] == ["a.png", "result"]


@pytest.mark.parametrize("out", [".", "results/run"])
def test_results_inside_the_data_are_left_out(tmp_path, out, capsys):
    make(tmp_path, "a.png", "more/plot.png", f"{out}/plot.png", f"{out}/earlier-runs/1/plot.png")
    assert listed(start(tmp_path / out, [tmp_path], ["plot.png"]), tmp_path) == ["a.png", "more/plot.png"]
    assert "because of --out" in capsys.readouterr().out


def test_only_system_files_are_skipped_without_a_word(tmp_path, capsys, monkeypatch):
    data = tmp_path / "data"
    make(data, "b.png", "a/c.png", "notes.doc", ".secret.png", "._b.png", ".DS_Store", "__MACOSX/b.png", "Thumbs.db")
    make(tmp_path, "elsewhere/d.png")
    for name, target in {"linked": "../elsewhere", "a/loop": "..", "gone.png": "nowhere"}.items():
        (data / name).symlink_to(target)
    run = start(tmp_path / "out", [data])
    assert listed(run, data) == ["a/c.png", "b.png", "linked/d.png"]
    named = [line.rpartition("/")[2] for line in capsys.readouterr().out.splitlines()]
    assert sorted(named) == [".secret.png", "gone.png", "loop", "notes.doc"]
    monkeypatch.setattr(folders, "MAX_FILES", 3)
    with pytest.raises(ValueError, match="the limit is 3"):
        listed(run, data)


def test_a_new_run_sets_earlier_checkpoints_aside_and_a_resumed_one_goes_on(tmp_path):
    def checkpoints(resume):
        return Checkpoints(start(tmp_path), "latest.pt", ["best.pt"], resume=resume, kept=["best.pt"])

    with pytest.raises(FileNotFoundError, match="nothing to resume"):
        checkpoints(resume=True)
    for number in (1, 2, 3):
        new = checkpoints(resume=False)
        assert new.load() is None
        assert number == 1 or torch.load(new.path) == {"run": number - 1}
        new.save({"best": number}, "best.pt")
        new.save({"run": 0})
        new.save({"run": number})
    resumed = checkpoints(resume=True)
    assert resumed.load() == {"run": 3}
    resumed.save({"run": 4})
    kept = {str(path.relative_to(tmp_path / "earlier-runs")): torch.load(path) for path in tmp_path.glob("*/*/*.pt")}
    assert kept == {f"{n}/{name}.pt": {key: n} for n in (1, 2) for name, key in [("latest", "run"), ("best", "best")]}
    resumed.path.write_bytes(resumed.path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"latest\.pt is damaged"):
        resumed.load()


def test_other_settings_cannot_be_resumed():
    require_same({"seed": 0}, {"seed": 0, "a newer setting": 1})
    with pytest.raises(ValueError, match="another seed: it was 0, and is 1"):
        require_same({"seed": 0}, {"seed": 1})


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("write", [torch.save, np.ndarray.tofile, lambda array, path: path.write_bytes(array)])
def test_a_full_disk_gives_one_line_and_leaves_the_last_checkpoint(tmp_path, write):
    checkpoints = Checkpoints(start(tmp_path), "latest.pt", resume=False)
    checkpoints.save({"epoch": 1})
    one_line = r"\AThere is no room to write \S*/latest\.pt .*\Z"
    with pytest.raises(OSError, match=one_line), file_size_limit(50_000), checkpoints.file() as path:
        write(np.ones(100_000), path)
    assert torch.load(checkpoints.path) == {"epoch": 1}
    assert list(tmp_path.iterdir()) == [checkpoints.path]


def test_ctrl_c_says_how_to_go_on_once_there_is_a_checkpoint(tmp_path, capsys):
    for has_checkpoint in (False, True):
        run = start(tmp_path)
        if has_checkpoint:
            Checkpoints(run, "latest.pt", resume=False).save({})
        with pytest.raises(KeyboardInterrupt), run:
            raise KeyboardInterrupt
        assert ("--resume" in capsys.readouterr().out) == has_checkpoint


def test_a_lack_of_memory_gives_one_line(tmp_path):
    require_memory("A small job", 1e6, "")
    with pytest.raises(MemoryError, match=r"A job needs about 1,000,000\.0 GB .* has .* Lower it"), start(tmp_path):
        require_memory("A job", 1e15, "Lower it.")
    with pytest.raises(MemoryError, match="ran out of memory"), start(tmp_path):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
