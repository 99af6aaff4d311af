import json
import re
import types

import pytest
import torch
from torch.utils import checkpoint

import mps_ports
from helpers import relative_error, with_gradients
from mps_ops import max_pool3d, upsample_trilinear3d
from mps_ops.runtime import Autotuner, KernelGate, autotuner, choices, registry
from mps_ops.volumes import batch_norm3d as _batch_norm3d
from mps_ops.volumes import conv3d as _conv3d


def double(x):
    return x + x


def fail(x):
    raise NotImplementedError("no such operator")


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the toy implementations advance. It also records the shapes that they get."""
    clock = types.SimpleNamespace(now=0.0, shapes=[])
    monkeypatch.setattr(autotuner, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def toy(clock, monkeypatch):
    """Make an autotuner whose default implementation, "old", takes 2 ms. Give each other one as (seconds, function)."""
    monkeypatch.setattr(Autotuner, "instances", {})
    monkeypatch.setattr(KernelGate, "instances", {})

    def timed(seconds, function):
        def run(x):
            clock.now += seconds
            clock.shapes.append(tuple(x.shape))
            return function(x)

        return run

    def make(save_choices=True, **others):
        implementations = {"old": (0.002, lambda x: 2 * x)} | others
        return Autotuner("toy", {name: timed(*pair) for name, pair in implementations.items()}, 1e-5, 0, save_choices)

    return make


@pytest.fixture
def x(mps):
    return torch.ones(1, 1, 4, 4, 4, device=mps, requires_grad=True)


@pytest.mark.parametrize(
    ("seconds", "function", "winner", "words"),
    [
        (0.001, double, "new", "new for 1 of 1 shapes (old 2.00 ms, new 1.00 ms)"),
        (0.003, double, "old", "old for 1 of 1 shapes"),
        (0.001, lambda x: 2.001 * x, "old", "new disagrees with the CPU"),
        (0.001, lambda x: x + x.detach(), "old", "new disagrees with the CPU"),
        (0.001, lambda x: 2 * x + torch.nan, "old", "new disagrees with the CPU"),
        (0.001, lambda x: 2 * x + (0 * x).sqrt(), "old", "new disagrees with the CPU (by inf)"),
        (0.001, fail, "old", "no such operator"),
    ],
    ids=["faster", "slower", "wrong value", "wrong gradient", "NaN value", "NaN gradient", "raises"],
)
def test_another_implementation_must_be_right_and_faster(toy, x, seconds, function, winner, words):
    tuner = toy(new=(seconds, function))
    assert "toy choice" not in mps_ports.status()
    assert tuner.pick(x) == winner
    assert words in mps_ports.status()["toy choice"]


def on_the_gpu(wrong):
    return lambda x: 2 * x if x.is_cpu else wrong(x)


@pytest.mark.parametrize(
    "wrong", [lambda x: 2.01 * x, lambda x: x + x.detach(), lambda x: x * torch.nan], ids=["value", "gradient", "NaN"]
)
def test_the_cpu_overrules_a_wrong_default_with_one_warning(toy, x, cache, caplog, wrong):
    others = {"as_wrong": (0.001, wrong), "slow": (0.009, double), "right": (0.004, double)}
    tuner = toy(old=(0.002, on_the_gpu(wrong)), **others)
    assert tuner.pick(x) == tuner.pick(x, variant=2) == "right"
    (message,) = caplog.messages
    assert re.search("toy on .*, old disagrees with the CPU .* So right runs instead", message)
    assert [fault.split()[0] for fault in tuner.faults()] == ["old", "as_wrong"]
    assert not cache.exists()


def test_the_user_hears_if_none_is_right(toy, x, caplog):
    tuner = toy(old=(0.002, on_the_gpu(torch.neg)), new=(0.003, lambda x: 2.01 * x))
    assert tuner.pick(x) == "new"
    assert "The closest, new, runs, and cannot be trusted" in caplog.text


def test_a_trial_in_which_all_agree_leaves_the_cpu_alone(toy, x):
    devices = set()
    toy(old=(0.002, lambda x: devices.add(x.device) or 2 * x), new=(0.001, double), broken=(0.001, fail)).pick(x)
    assert devices == {x.device}


def test_conv3d_is_right_where_torchs_is_wrong(mps, fix, monkeypatch, caplog):
    stock = torch.nn.functional.conv3d
    monkeypatch.setattr(torch.nn.functional, "conv3d", lambda x, *rest: stock(x, *rest) * (1 if x.is_cpu else 1.1))
    tensors = torch.randn(2, 3, 4, 6, 6), torch.randn(4, 3, 3, 3, 3), torch.randn(4)

    def convolve(*tensors):
        return _conv3d.conv3d(*tensors, (1,) * 3, (1,) * 3, 1)

    results = with_gradients(convolve, *tensors, device=mps)
    assert "torch disagrees with the CPU" in caplog.text
    assert max(map(relative_error, results, with_gradients(convolve, *tensors))) < 1e-5


def norm(channels):
    return [(channels,), (channels,)]


# The shapes of each op's tensors, and its options.
REAL_TRIALS = {
    "conv2d": ([(2, 3, 6, 6), (4, 3, 3, 3)], (1, 1)),
    "separable_conv2d": ([(2, 3, 6, 6), (3, 1, 3, 3), (4, 3, 1, 1)], (1,)),
    "trained_conv2d": ([(2, 3, 6, 6), (4, 3, 3, 3), (4,)], ((1, 1),)),
    "conv_block": ([(2, 3, 6, 6), (4, 3, 1, 1), *norm(4)], (True, 0)),
    "batch_norm_activation": ([(2, 3, 6, 6), None, *norm(3)], (True, 0)),
    "batch_norm3d": ([(2, 3, 4, 4, 4), *norm(3)], (True,)),
    "conv3d": ([(2, 3, 4, 4, 4), (4, 3, 3, 3, 3), (4,)], ((1,) * 3, (1,) * 3, 1)),
    "upsampled_conv3d": ([(1, 2, 3, 3, 3), (4, 3, 3, 3, 3)], ()),
    "max_pool3d": ([(2, 3, 4, 4, 4)], (2, 2)),
    "upsample_trilinear3d": ([(2, 3, 4, 4, 4)], ()),
}


@pytest.mark.parametrize("name", registry.autotuners())
def test_the_cpu_can_vouch_for_each_real_default(mps, fix, monkeypatch, name):
    tuner, (shapes, options) = registry.autotuners()[name], REAL_TRIALS[name]
    default, function = next(iter(tuner.implementations.items()))
    monkeypatch.setattr(tuner, "implementations", {default: function, "wrong": lambda *each: 1.1 * function(*each)})
    is_trained = name not in ("conv2d", "separable_conv2d", "upsampled_conv3d")
    for dtype in [torch.float32] if is_trained else [torch.float32, torch.float16]:
        tensors = [shape and torch.ones(shape, device=mps, dtype=dtype, requires_grad=is_trained) for shape in shapes]
        assert tuner.pick(*tensors, options=options) == default
        assert tuner.faults() == ["wrong disagrees with the CPU (by 0.1)"]


def test_a_trial_with_frozen_weights_does_not_vouch_for_their_gradient(toy, x, clock):
    def wrong_for_the_weight(x, weight):
        clock.now += 0.001
        return x * weight.detach() + 0 * weight

    def trusted(x, weight):
        clock.now += 0.002
        return x * weight

    tuner, weight = Autotuner("toy", {"old": trusted, "new": wrong_for_the_weight}, 1e-5), x.new_ones(4)
    assert tuner.pick(x, weight) == "new"
    assert tuner.pick(x, weight.requires_grad_()) == "old"


@pytest.mark.parametrize("kept", [None, [torch.ops.aten.sin.default]], ids=["whole", "selective"])
def test_a_first_call_can_be_checkpointed(toy, x, kept):
    """The repeated call has no trial and no first-use check, and must find its own tensors."""
    tuner = toy(old=(0.002, torch.sin), new=(0.001, torch.sin))
    gate = KernelGate("toy", lambda device, kernel: [torch.zeros(3, device=device).sin()])

    def layer(x):
        assert gate.is_open(x.device)
        return tuner.implementations[tuner.pick(x)](3 * x).square()

    options = {"context_fn": lambda: checkpoint.create_selective_checkpoint_contexts(kept)} if kept else {}
    (grad,) = torch.autograd.grad(checkpoint.checkpoint(layer, x, use_reentrant=False, **options).sum(), x)
    torch.testing.assert_close(grad, 3 * (6 * x).sin())


def test_any_number_of_implementations(toy, x):
    assert toy().pick(x) == "old"
    tuner = toy(wrong=(0.0001, torch.neg), fast=(0.001, double), broken=(0.0001, fail), fastest=(0.0005, double))
    assert tuner.pick(x) == "fastest"
    assert "fastest 0.50 ms, wrong disagrees with the CPU (by 1.5), broken failed" in tuner.describe()


def test_an_implementation_can_stay_out_of_a_trial(toy, x):
    tuner = toy(unsuited=(0.0001, fail), new=(0.001, double))
    assert tuner.pick(x, without=("unsuited",)) == "new"
    assert "unsuited" not in tuner.describe()


def test_it_times_once_on_a_small_input(mps, toy, clock, monkeypatch):
    monkeypatch.setattr(autotuner, "_MAX_TRIAL_ELEMENTS", 512)
    tuner = toy(new=(0.001, double))
    tuner.pick(torch.ones(4, 2, 4, 64, 16, device=mps))
    assert set(clock.shapes) == {(1, 2, 4, 8, 8)}
    clock.shapes.clear()
    tuner.pick(torch.ones(3, 2, 4, 64, 16, device=mps))
    assert not clock.shapes


@pytest.mark.parametrize(("seconds", "runs"), [(0.005, 2), (0.0035, 3), (0.0021, 8)])
def test_the_clearer_the_loss_the_sooner_a_trial_ends(toy, x, clock, seconds, runs):
    """Each implementation runs once to be checked, and then once in each round."""
    assert toy(new=(seconds, double)).pick(x) == "old"
    assert len(clock.shapes) == 2 * runs


def test_a_loser_is_dropped_while_the_others_go_on(toy, x):
    slow_runs = []
    tuner = toy(slow=(0.01, lambda x: slow_runs.append(1) or double(x)), close=(0.0018, double))
    assert tuner.pick(x) == "close"
    assert len(slow_runs) == 2


def test_one_late_answer_of_the_device_does_not_drop_a_short_call(toy, x, clock):
    delays = iter([0, 0.00015])

    def late_once(x):
        clock.now += next(delays, 0)
        return double(x)

    assert toy(old=(0.00003, double), new=(0.00002, late_once)).pick(x) == "new"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Turn saving on, with an empty cache, and return the folder of the choices."""
    monkeypatch.setenv("MPS_PORTS_SAVE_CHOICES", "1")
    monkeypatch.setenv("MPS_PORTS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "autotuner"


def test_a_later_process_runs_no_trial(toy, x, clock, cache):
    assert toy(new=(0.001, double)).pick(x) == "new"
    clock.shapes.clear()
    later = toy(new=(0.003, double))
    assert later.pick(x) == "new"
    assert not clock.shapes
    assert f"(old 2.00 ms, new 1.00 ms, 1 read from {cache})" in later.describe()
    assert [path.suffix for path in cache.iterdir()] == [".json"]
    assert later.pick(x.detach()) == later.pick(x.half()) == later.pick(x, variant=8) == "old"


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(choices, "_chip", lambda device: "Another chip"),
        lambda patch: patch.setattr(choices.cache, "ops_digest", lambda: "another version"),
        lambda patch: patch.setattr(torch, "__version__", "2.99.0"),
        lambda patch: patch.setattr("platform.release", lambda: "99.0"),
        lambda patch: patch.setenv("MPS_PORTS_KERNELS", "0"),
        lambda patch: patch.setenv("MPS_PORTS_SAVE_CHOICES", "0"),
        lambda patch: patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True),
    ],
    ids=["chip", "our version", "torch", "system", "no kernels", "turned off", "deterministic"],
)
def test_a_choice_serves_only_the_setting_that_it_was_timed_in(toy, x, cache, monkeypatch, change):
    toy(new=(0.001, double)).pick(x)
    with monkeypatch.context() as patch:
        change(patch)
        assert toy(new=(0.003, double)).pick(x) == "old"
    assert toy(new=(0.003, double)).pick(x) == "new"


def test_a_choice_does_not_outlive_a_change_of_torchs_own_variables(toy, simulate, x, cache, monkeypatch):
    toy(new=(0.001, double)).pick(x)
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "1")
    assert toy(new=(0.003, double)).pick(x) == "old"


@pytest.mark.parametrize(
    "damage", [b"", b'{"call": "to', b"\xff\x00", b"[]", {"winner": "gone"}, {"winner": []}, {"seconds": {"old": "x"}}]
)
def test_a_damaged_file_is_replaced(toy, x, cache, damage):
    toy(new=(0.001, double)).pick(x)
    [file] = cache.iterdir()
    file.write_bytes(
        damage if isinstance(damage, bytes) else json.dumps(json.loads(file.read_text()) | damage).encode()
    )
    assert toy(new=(0.003, double)).pick(x) == "old"
    assert json.loads(file.read_text())["winner"] == "old"


def test_a_cache_that_cannot_be_written_is_harmless(toy, x, cache):
    cache.parent.write_text("This is a file, and not a folder.")
    assert toy(new=(0.001, double)).pick(x) == "new"
    assert toy(new=(0.003, double)).pick(x) == "old"


def test_what_is_never_saved(toy, x, cache, monkeypatch):
    toy(new=(0.001, fail)).pick(x)
    toy(save_choices=False, new=(0.001, double)).pick(x)
    monkeypatch.setenv("MPS_PORTS_SAVE_CHOICES", "0")
    toy(new=(0.001, double)).pick(x)
    assert not cache.exists()
    monkeypatch.setenv("MPS_PORTS_SAVE_CHOICES", "no")
    with pytest.raises(ValueError, match="MPS_PORTS_SAVE_CHOICES must be 0 or 1"):
        toy().pick(x)


def test_the_choices_lie_beside_the_downloads(monkeypatch):
    monkeypatch.delenv("MPS_PORTS_CACHE", raising=False)
    assert choices.cache_folder().parent == pytest.importorskip("pooch").os_cache("mps-ports")


def test_the_user_can_fix_the_choice(toy, x, clock, monkeypatch):
    tuner = toy(new=(0.001, double))
    monkeypatch.setenv("MPS_PORTS_TOY", "old")
    assert tuner.pick(x) == "old"
    assert not clock.shapes
    assert mps_ports.status()["toy choice"] == "old: fixed by MPS_PORTS_TOY"
    monkeypatch.setenv("MPS_PORTS_TOY", "newest")
    with pytest.raises(ValueError, match="MPS_PORTS_TOY must be old, new or auto"):
        tuner.pick(x)


@pytest.mark.parametrize(("memory_bytes", "words"), [(2**18, "Invalid buffer size"), (2**19, "out of memory")])
def test_a_shortage_of_memory_during_a_trial_rules_nothing_out(simulate, toy, x, memory_bytes, words):
    def hungry(x):
        scratch = [x.new_empty(2**16) for _ in range(4)]
        del scratch
        return double(x)

    tuner = toy(new=(0.001, hungry))
    simulate(memory_bytes=memory_bytes)
    with pytest.raises(RuntimeError, match=words):
        tuner.pick(x)
    simulate()
    assert tuner.pick(x) == "new"


def gate_that_notes(checks, passes=True):
    def probe(device, kernel):
        checks.append(kernel)
        return [torch.tensor([kernel and not passes], device=device)]

    return KernelGate("toy", probe)


@pytest.mark.parametrize(("seconds", "winner"), [(0.001, "new"), (0.003, "old")])
def test_a_later_process_checks_a_kernel_only_if_it_was_chosen(toy, x, cache, seconds, winner):
    first, later = [], []
    for checks in (first, later):
        assert toy(new=(seconds, double)).pick(x, gates={"new": gate_that_notes(checks)}) == winner
    assert (any(first), any(later)) == (True, winner == "new")


@pytest.mark.parametrize("way", ["in a trial", "saved", "named"])
def test_a_kernel_that_fails_its_check_is_never_picked(toy, x, cache, monkeypatch, way):
    monkeypatch.setenv("MPS_PORTS_STRICT", "0")
    monkeypatch.setenv("MPS_PORTS_TOY", "new" if way == "named" else "auto")
    if way == "saved":
        toy(new=(0.001, double)).pick(x)
    tuner, gates = toy(new=(0.001, double)), {"new": gate_that_notes([], passes=False)}
    with pytest.warns(RuntimeWarning, match="disagrees"):
        assert tuner.pick(x, gates=gates) == tuner.pick(x, gates=gates) == "old"
    # A process in which the kernel works is not held to that choice.
    assert toy(new=(0.001, double)).pick(x, gates={"new": gate_that_notes([])}) == "new"


def test_without_kernels_choices_are_saved_and_a_lone_implementation_has_no_trial(toy, x, cache, clock, monkeypatch):
    monkeypatch.setenv("MPS_PORTS_KERNELS", "0")
    gates = {"kernel": gate_that_notes([])}
    assert toy(kernel=(0, double), new=(0.001, double)).pick(x, gates=gates) == "new"
    clock.shapes.clear()
    assert toy(kernel=(0, double), new=(0.003, double)).pick(x, gates=gates) == "new"
    assert (lone := toy(kernel=(0, double))).pick(x, gates=gates, variant=1) == "old"
    monkeypatch.setattr(choices, "load", lambda *_: pytest.fail("A later call looked on the disk."))
    assert lone.pick(x, gates=gates, variant=1) == "old"
    assert not clock.shapes
    assert not lone.describe()


def test_strict_mode_reaches_through_a_trial(toy, x):
    gate = KernelGate("wrong", lambda device, kernel: [torch.tensor([float(kernel)], device=device)])
    with pytest.raises(RuntimeError, match="MPS_PORTS_STRICT"):
        toy(new=(0.001, lambda x: gate.is_open(x.device))).pick(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_real_implementation_passes_its_trial_and_leaves_the_random_state_alone(mps, fix, mode):
    x, weight, scale = (torch.randn(shape).to(mps).requires_grad_() for shape in ((2, 3, 4, 6, 6), (3,) * 5, (3,)))
    states = torch.get_rng_state(), getattr(torch, mps.type).get_rng_state()
    with mode():
        max_pool3d(x)
        upsample_trilinear3d(x)
        _conv3d.conv3d(x, weight, scale, (1,) * 3, (1,) * 3, 1)
        _batch_norm3d.is_faster_flat(x, scale, scale, training=mode is torch.enable_grad)
    assert all(map(torch.equal, states, (torch.get_rng_state(), getattr(torch, mps.type).get_rng_state())))
    assert Autotuner.instances["conv3d"]._outcomes
    assert Autotuner.instances["batch_norm3d"]._outcomes
    for real in Autotuner.instances.values():
        assert all(not outcome.faults and len(outcome.seconds) >= 2 for outcome in real._outcomes.values())
