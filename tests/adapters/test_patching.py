import importlib
import pickle
import random
import sys
import threading
import time
import types
from concurrent.futures import Future
from multiprocessing import spawn

import pytest
import torch

import mps_ops
import mps_ports
import mps_sim
from mps_ops.runtime import registry
from mps_ports._core import patching as _patching
from mps_ports._core.changes import change, rebind, replace
from mps_ports._core.fallback import NotCovered, report_fallback, report_fast_path
from mps_ports._core.on_import import when_imported
from mps_ports._core.workers import in_spawned_processes


class Base:
    def inherited(self):
        return "base"


class Target(Base):
    @staticmethod
    def static():
        return "original"


@pytest.fixture
def table(monkeypatch):
    """The changes of a port named "toy"."""
    rows = [
        replace(Target, "static", "ours"),
        replace(Target, "inherited", "ours"),
        replace(Target, "new", 1, new=True),
    ]
    monkeypatch.setitem(sys.modules, "mps_ports.toy._patches", types.SimpleNamespace(table=lambda: rows))
    monkeypatch.setitem(_patching.PORTS, "toy", ("pytest",))
    yield rows
    mps_ports.unpatch()


def test_patching_twice_and_unpatching_restores_the_same_objects(table):
    before = dict(vars(Target))
    mps_ports.patch("toy")
    with mps_ports.patch("toy"):
        pass
    assert (Target.static, Target.inherited, Target.new) == ("ours", "ours", 1)
    assert mps_ports.status()["toy"].startswith("patched")
    mps_ports.unpatch()
    assert dict(vars(Target)) == before
    assert mps_ports.status()["toy"].startswith("not patched")


def test_the_context_manager_unpatches_after_an_error(table):
    with pytest.raises(KeyError), mps_ports.patch("toy"):
        raise KeyError(Target.new)
    assert Target.static() == "original"


def test_a_missing_target_is_named_and_nothing_changes(table):
    table.append(replace(Target, "gone", 1))
    with pytest.raises(AttributeError, match=r"Target\.gone"):
        mps_ports.patch("toy")
    assert Target.static() == "original"


@change
def failing(undo, error):
    raise error


@pytest.mark.parametrize("error", [TypeError, KeyboardInterrupt])
def test_a_change_that_raises_rolls_back_every_port(table, monkeypatch, error):
    second = [replace(Target, "static", "second"), failing(error())]
    monkeypatch.setitem(sys.modules, "mps_ports.second._patches", types.SimpleNamespace(table=lambda: second))
    monkeypatch.setitem(_patching.PORTS, "second", ("pytest",))
    before = dict(vars(Target))
    with pytest.raises(error):
        mps_ports.patch("toy", "second")
    assert dict(vars(Target)) == before
    assert all(mps_ports.status()[port].startswith("not patched") for port in ("toy", "second"))
    second.pop()
    mps_ports.patch("toy", "second")
    assert Target.static == "second"
    mps_ports.unpatch()
    assert dict(vars(Target)) == before


def test_one_change_that_cannot_be_undone_does_not_hold_up_the_others(table):
    mps_ports.patch("toy")
    del Target.new
    with pytest.raises(AttributeError):
        mps_ports.unpatch()
    assert (Target.static(), Target().inherited()) == ("original", "base")


def test_a_module_that_refuses_assignment_is_patched_and_restored(table, monkeypatch):
    class Frozen(types.ModuleType):
        def __setattr__(self, name, value):
            raise TypeError("frozen")

    def original(): ...

    def replacement(): ...

    module = Frozen("frozen")
    vars(module)["function"] = original
    monkeypatch.setitem(sys.modules, "frozen", module)
    table.append(rebind(original, replacement))
    with mps_ports.patch("toy"):
        assert module.function is replacement
    assert module.function is original


def test_each_fallback_warns_once_and_shows_in_status(table, caplog):
    for reason in ("it is odd", NotCovered("it is odd"), "it is long"):
        report_fallback("toy", "Training", reason)
    report_fallback("toy", "Export", "it is odd")
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 3
    assert {name: line for name, line in mps_ports.status().items() if "fallback" in name} == {
        "toy fallback: Training": "took upstream's slower path, because it is odd; and because it is long",
        "toy fallback: Export": "took upstream's slower path, because it is odd",
    }


def test_a_folder_of_data_is_no_framework(tmp_path, monkeypatch):
    (tmp_path / "pictures").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(_patching.PORTS, "toy", ("pictures",))
    assert not _patching.is_installed("toy")


def test_an_unknown_port():
    with pytest.raises(ValueError, match=r"'jax'.*scvi"):
        mps_ports.patch("jax")


def test_status_lists_the_work_that_was_done_and_runs_nothing(simulate, mps):
    for op in (*registry.gates().values(), *registry.autotuners().values()):
        op.reset()
    mps_ops.softplus(torch.ones(3, device=mps))
    report_fast_path("pyg", "Training", "one fused step")
    with mps_sim.count() as counts:
        status = mps_ports.status()
    assert not counts["launch"]
    assert {name: line for name, line in status.items() if "patched" not in line and "fixed" not in line} == {
        **{port: status[port] for port in _patching.PORTS if not _patching.is_installed(port)},
        "pyg fast path: Training": "took the fast path: one fused step",
        "softplus": f"Metal kernel on {mps}: it passed its check",
    }
    assert len(repr(status).splitlines()) == len(status)


def test_a_change_to_a_module_waits_for_its_import(table, tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 'stock'")
    monkeypatch.syspath_prepend(tmp_path)
    table.append(when_imported("awaited", lambda module: [replace(module, "value", "ours")]))
    finders = list(sys.meta_path)
    with mps_ports.patch("toy"):
        assert "awaited" not in sys.modules
    assert sys.meta_path == finders
    with mps_ports.patch("toy"):
        module = importlib.import_module("awaited")
        assert module.value == "ours"
    assert sys.modules.pop("awaited").value == "stock"


def test_changes_for_spawned_processes_can_be_undone_in_any_order():
    stock, changes = spawn.get_preparation_data, [in_spawned_processes(port) for port in ("pyg", "cuda")]
    for each in changes:
        each.__enter__()
    changes[0].__exit__()
    settings = pickle.dumps(spawn.get_preparation_data("worker")["mps_ports._core.workers"]._arguments[1])
    changes[1].__exit__()
    assert (b"pyg" in settings, b"cuda" in settings) == (False, True)
    assert spawn.get_preparation_data is stock


@pytest.mark.parametrize("seed", range(10))
def test_replacements_of_one_attribute_can_be_undone_in_any_order(seed):
    generator, before, in_force = random.Random(seed), dict(vars(Target)), {}
    for value in range(12):
        in_force[value] = replace(Target, "inherited", value)
        in_force[value].__enter__()
        while in_force and (generator.random() < 0.4 or value == 11):
            in_force.pop(generator.choice(list(in_force))).__exit__()
            assert Target.inherited == max(in_force, default=Base.inherited)
    assert dict(vars(Target)) == before


def test_a_scope_limits_a_rebinding_to_one_package(monkeypatch):
    def original(): ...

    modules = [types.ModuleType(name) for name in ("mine", "mine.inner", "mineral")]
    for module in modules:
        module.function = original
        monkeypatch.setitem(sys.modules, module.__name__, module)
    with rebind(original, lambda: None, scope="mine"):
        assert [module.function is original for module in modules] == [False, False, True]
    assert all(module.function is original for module in modules)


def in_thread(function):
    """Start a function, and return a future. The thread is a daemon, so that a deadlock fails only its test."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def test_each_threads_block_is_patched_throughout(table, request):
    interval, before = sys.getswitchinterval(), dict(vars(Target))
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-6)

    def work():
        for _ in range(300):
            with mps_ports.patch("toy"):
                time.sleep(1e-4)
                assert Target.static == "ours"

    for future in [in_thread(work) for _ in range(4)]:
        future.result(timeout=60)
    assert dict(vars(Target)) == before


def test_a_port_lasts_until_the_last_block_ends(table):
    first = mps_ports.patch("toy")
    first.__enter__()
    with mps_ports.patch("toy"):
        first.__exit__()
        assert Target.static == "ours"
    assert Target.static() == "original"


def test_patching_waits_for_another_threads_import_without_deadlock(table, tmp_path, monkeypatch):
    """The patch needs a module that another thread is importing, and that module needs the patch's lock."""
    events = types.SimpleNamespace(importing=threading.Event(), patching=threading.Event())
    monkeypatch.setitem(sys.modules, "events", events)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "slow_import.py").write_text(
        "import events, mps_ports\nevents.importing.set()\nevents.patching.wait(20)\n"
        "mps_ports.unpatch('cuda')\nvalue = 'stock'"
    )
    table.append(change(lambda undo: events.patching.set())())
    table.append(when_imported("slow_import", lambda module: [replace(module, "value", "ours")]))
    importing = in_thread(lambda: importlib.import_module("slow_import"))
    assert events.importing.wait(20)
    in_thread(lambda: mps_ports.patch("toy")).result(timeout=20)
    assert importing.result(timeout=20).value == "ours"
    mps_ports.unpatch("toy")
    assert sys.modules.pop("slow_import").value == "stock"
