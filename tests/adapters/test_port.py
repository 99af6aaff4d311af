"""``mps_ports.port`` gives any convolutional network our layers and fused inference, and changes nothing else."""

import copy
import functools
import io
import operator
import os
import pickle
import random
import sys
import threading
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import mps_ports
import mps_sim
from helpers import relative_error, with_gradients
from mps_ops.compiler import FusedNetwork
from mps_ops.runtime import Recording
from mps_ports._core import parity
from mps_ports._core.networks import graphs, inference

# The largest error in these tests is 2e-7 on the simulator.
TOLERANCE = 1e-5
WORK = "port", "Inference with Network"


class Network(nn.Module):
    """A small 3-D UNet. ``extra`` takes the network and its result."""

    def __init__(self, extra=None):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU(), nn.MaxPool3d(2))
        self.up = nn.Sequential(nn.ConvTranspose3d(4, 2, 2, 2), nn.InstanceNorm3d(2), nn.PReLU())
        self.extra, self.calls, self.seen = extra, 0, []
        self.settings = SimpleNamespace(gain=1, nested={"gains": [1]}, array=np.ones(1), tensors=[torch.ones(())])

    def forward(self, x, scale=1.0):
        out = self.up(self.down(x)) * scale
        return self.extra(self, out) if self.extra else out


@pytest.fixture
def x():
    return torch.randn(2, 1, 4, 6, 8)


def pair(mps, extra=None):
    stock = Network(extra).eval()
    return stock, mps_ports.port(copy.deepcopy(stock)).to(mps)


@torch.no_grad()
def worst_error(stock, ported, x, mps, **options):
    return max(relative_error(ported(x.to(mps), **options), stock(x, **options)) for _ in range(3))


@pytest.mark.parametrize("release", ["2.7", "2.11"])
def test_training_and_inference_give_the_networks_results(simulate, mps, fix, x, fallbacks, release):
    simulate(release)
    fix()
    stock, ported = pair(mps)
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert worst_error(stock, ported, x[:1, ..., :4], mps, scale=2.0) < TOLERANCE
    assert worst_error(stock, ported, x[:1, ..., :4], mps, scale=3.0) < TOLERANCE
    assert "one graph of fused layers" in mps_ports.status()["port fast path: Inference with Network"]
    expected, actual = with_gradients(stock.train(), x), with_gradients(ported.train(), x, device=mps)
    assert max(map(relative_error, actual, expected)) < TOLERANCE
    # Training has moved the running statistics.
    assert worst_error(stock.eval(), ported.eval(), x, mps) < TOLERANCE
    assert not fallbacks


def test_a_resnet_takes_a_launch_for_each_convolution(simulate, mps, fix, fallbacks):
    resnet = pytest.importorskip("torchvision.models.resnet")
    fix(conv2d="kernel")
    stock, x = (
        nn.Sequential(resnet.BasicBlock(4, 4), nn.MaxPool2d(3, 2, 1), resnet.BasicBlock(4, 4)),
        torch.randn(2, 4, 9, 9),
    )
    ported = mps_ports.port(copy.deepcopy(stock.eval())).to(mps)
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    with torch.no_grad(), mps_sim.count() as counts:
        ported(x.to(mps))
    assert (counts["kernel"], counts["sync"].total(), fallbacks) == ({"conv2d": 4, "max_pool2d": 1}, 0, {})


def counts_its_calls(network, out):
    network.calls += 1
    return out * network.calls


def counts_from_its_first_call(network, out):
    network.count = getattr(network, "count", 0) + 1
    return out * network.count


def counts_in_its_settings(network, out):
    network.settings.gain += 1
    return out * network.settings.gain


def lists_its_shapes(network, out):
    network.seen.append(out.shape)
    return out * len(network.seen)


def keeps_its_result(network, out):
    network.last = out
    return out


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (counts_its_calls, "reads its attribute calls"),
        (counts_from_its_first_call, "reads its attribute count"),
        (counts_in_its_settings, "its forward pass changes it"),
        (lambda _, out: out * (random.random() < 2), "random numbers without torch"),
        (lambda _, out: out * (np.random.rand() < 2), "random numbers without torch"),
        (lambda _, out: out + 0 * torch.rand((), generator=torch.default_generator), "a generator of its own"),
        (lists_its_shapes, "its forward pass changes it"),
        (keeps_its_result, "keeps a tensor"),
        (lambda _, out: out if out.max() > 0 else -out, "reads a tensor's values"),
    ],
)
def test_a_network_that_cannot_be_traced_is_fused_in_parts(mps, fix, x, fallbacks, extra, words):
    fix()
    stock, ported = pair(mps, extra)
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert (ported.calls, ported.seen) == (stock.calls, stock.seen)
    assert list(fallbacks) == [WORK]
    assert words in fallbacks[WORK][0]
    assert "port fast path: Inference with Sequential" in mps_ports.status()
    assert not any("forward" in vars(part) for part in ported.modules())


def test_parts_keep_no_recordings(mps, fix, x, monkeypatch):
    fix()
    monkeypatch.setattr(Recording, "record", lambda *_: pytest.fail("A part was recorded."))
    assert worst_error(*pair(mps, keeps_its_result), x, mps) < TOLERANCE


def applies_its_settings(network, out):
    settings = network.settings
    return out * settings.gain * settings.nested["gains"][-1] * settings.array.item() * settings.tensors[0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda settings: setattr(settings, "gain", 2),
        lambda settings: settings.nested["gains"].append(2),
        lambda settings: settings.array.fill(2),
        lambda settings: settings.tensors[0].data.fill_(2),
    ],
)
def test_an_edit_inside_an_attribute_is_followed(mps, fix, x, fallbacks, edit):
    fix()
    stock, ported = pair(mps, applies_its_settings)
    worst_error(stock, ported, x, mps)
    edit(stock.settings)
    edit(ported.settings)
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert not fallbacks


SCRIPT = """
import collections, dataclasses, functools, pathlib, random, typing
import logging, numpy, torch
import gains
GAIN, OPTIONS, FEATURES, CALLS, LOGGER = 1, {"gains": [1]}, [], 0, logging.getLogger("script")
class Defaults:
    gain = 1
    @property
    def current(self):
        return GAIN
DEFAULTS = Defaults()
def gain():
    LOGGER.debug("A logger is no reason to leave the network unfused.")
    return GAIN
def counter():
    gain = 1
    def advance():
        nonlocal gain
        gain += 1
        return gain
    return advance, lambda: gain
advance, enclosed = counter()
def imported():
    from gains import GAIN
    return GAIN
def by_default(gains=[1]):
    return gains[0]
def count():
    global CALLS
    CALLS += 1
    return CALLS
def count_inside():
    OPTIONS["gains"][0] += 1
    return OPTIONS["gains"][0]
TICKETS, DRAWS, TALLY, TOTAL = iter(range(1, 100)), random.Random(0), collections.Counter(a=1, b=1), numpy.zeros(1)
QUEUE = dict(enumerate(range(1, 9)))
def count_in(holder, key):
    holder[key] += 1
    return float(holder[key])
def count_anew(owner):
    owner.count = getattr(owner, "count", 0) + 1
    return owner.count
def count_in_a_new_global():
    global LATEST
    LATEST = globals().get("LATEST", 0) + 1
    return LATEST
class Derived(Defaults):
    def __len__(self):
        return GAIN
class Pair(typing.NamedTuple):
    gain: int
    path: pathlib.Path = pathlib.Path("a")
@dataclasses.dataclass(slots=True, unsafe_hash=True)
class Slotted:
    gain: int
class Lookup:
    __slots__ = ("table",)
    def __getattr__(self, name):
        return self.table[name]
class Table(dict):
    pass
class Picture:
    __array_interface__, shape, nbytes, tobytes = {}, (1,), 1, lambda _: b"1"
PICTURE = Picture()
PAIR, SLOTTED, LOOKUP, TABLE, UNSET = Pair(1), Slotted(1), Lookup(), Table(), object()
LOOKUP.table, TABLE.gain, gain.factor, get = {"gain": 1}, 1, 1, OPTIONS.get
@functools.singledispatch
def dispatched(value):
    return 0
dispatched.register(int, lambda _: GAIN)
DEVICE = torch.device("mps")
class Script(Network):
    gains = [1]
    def factor(self, out):
        return FACTOR
    @torch.no_grad()
    def forward(self, x):
        out = super().forward(x)
        return out * self.factor(out)
"""


def script_network(monkeypatch, factor):
    """Return a user's script, and its network, which multiplies its result by the expression ``factor``."""
    monkeypatch.setitem(sys.modules, "gains", gains := ModuleType("gains"))
    gains.GAIN, script = 1, {"__name__": "script", "Network": Network}
    exec(SCRIPT.replace("FACTOR", factor), script)
    torch.manual_seed(0)
    return script, script["Script"]().eval()


@pytest.mark.parametrize(
    ("factor", "edit"),
    [
        ("GAIN", "GAIN = 2"),
        ("GAIN", "GAIN = torch.tensor(2.0)"),
        ("gain()", "GAIN = 2"),
        ("gain()", "gain = lambda: 2"),
        ("sum(GAIN for _ in range(2))", "GAIN = 2"),
        ("OPTIONS['gains'][-1]", "OPTIONS['gains'].append(2)"),
        ("gains.GAIN", "gains.GAIN = 2"),
        ("imported()", "gains.GAIN = 2"),
        ("Defaults.gain", "Defaults.gain = 2"),
        ("DEFAULTS.gain", "DEFAULTS.gain = 2"),
        ("DEFAULTS.current", "GAIN = 2"),
        ("enclosed()", "advance()"),
        ("by_default()", "by_default.__defaults__[0][0] = 2"),
        ("self.gains[0]", "Script.gains[0] = 2"),
        ("getattr(gains, 'GAIN')", "gains.GAIN = 2"),
        ("getattr(gains, 'LATER', 1)", "gains.LATER = 2"),
        ("Derived.gain", "Derived.gain = 2"),
        ("len(Derived())", "GAIN = 2"),
        ("gain.factor", "gain.factor = 2"),
        ("get('gains')[0]", "OPTIONS['gains'] = [2]"),
        ("PAIR.gain * len(PAIR.path.name)", "PAIR = Pair(2)"),
        ("SLOTTED.gain", "SLOTTED.gain = 2"),
        ("LOOKUP.gain", "LOOKUP.table['gain'] = 2"),
        ("TABLE.gain", "TABLE.gain = 2"),
        ("GAIN * PICTURE.nbytes", "GAIN = 2"),
        ("dispatched(0)", "GAIN = 2"),
        ("1 + isinstance(GAIN, float)", "GAIN = 1.0"),
        ("typing.cast(typing.Optional[int], UNSET and GAIN)", "GAIN = 2"),
        ("GAIN * torch.ones(1).to(DEVICE).to(out.device)", "GAIN = 2"),
    ],
)
def test_a_variable_outside_the_network_is_followed(mps, fix, x, fallbacks, monkeypatch, factor, edit):
    fix()
    script, stock = script_network(monkeypatch, factor)
    ported = mps_ports.port(copy.deepcopy(stock)).to(mps)
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    before = stock(x)
    exec(edit, script)
    torch.testing.assert_close(stock(x), 2 * before)
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert not fallbacks


def test_a_variable_that_forward_does_not_name_causes_no_trace(mps, fix, x, monkeypatch):
    fix()
    script, stock = script_network(monkeypatch, "gain()")
    worst_error(stock, ported := mps_ports.port(copy.deepcopy(stock)).to(mps), x, mps)
    monkeypatch.setattr(graphs, "fuse_network", lambda *_: pytest.fail("It was traced again."))
    exec("count(); count_inside(); advance(); factor = out = 3", script)
    assert worst_error(stock, ported, x, mps) < TOLERANCE


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        ("count()", "changes CALLS"),
        ("count_inside()", "changes OPTIONS"),
        ("advance()", "changes gain"),
        ("FEATURES.append(out) or len(FEATURES)", "changes FEATURES"),
        ("count_in(TALLY, 'a') * TALLY['b']", "changes TALLY"),
        ("count_in(TOTAL, 0)", "changes TOTAL"),
        ("QUEUE.pop(next(iter(QUEUE)))", "changes QUEUE"),
        ("count_anew(Defaults)", "changes Defaults"),
        ("count_in_a_new_global()", "changes LATEST"),
        ("DRAWS.random()", "names DRAWS"),
        ("next(TICKETS)", "names TICKETS, whose changes cannot be watched"),
    ],
)
def test_a_network_that_changes_a_variable_does_so_once_a_call(mps, fix, x, fallbacks, monkeypatch, factor, words):
    fix()
    stock, ported = (script_network(monkeypatch, factor)[1] for _ in range(2))
    assert worst_error(stock, mps_ports.port(ported).to(mps), x, mps) < TOLERANCE
    assert words in fallbacks["port", "Inference with Script"][0]


@pytest.mark.parametrize("is_read", [False, True])
def test_an_attribute_that_cannot_be_watched_matters_only_if_it_is_read(mps, fix, x, fallbacks, is_read):
    fix()
    stock, ported = pair(mps, lambda network, out: out * (1 + network.lock.locked()) if is_read else out)
    stock.lock = ported.lock = threading.Lock()
    worst_error(stock, ported, x, mps)
    with stock.lock:
        assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert bool(fallbacks) == is_read


def test_a_lightning_module_sees_its_trainer(mps, fix, x):
    lightning = pytest.importorskip("lightning.pytorch")
    fix()

    class Annealed(Network, lightning.LightningModule):
        pass

    stock = Annealed(lambda network, out: out * (1 + network.current_epoch)).eval()
    ported = mps_ports.port(copy.deepcopy(stock)).to(mps)
    stock.trainer = ported.trainer = trainer = lightning.Trainer(accelerator="cpu", logger=False)
    progress = trainer.fit_loop.epoch_progress.current
    progress.processed = progress.completed = 3
    assert stock.current_epoch == 3
    assert worst_error(stock, ported, x, mps) < TOLERANCE


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_cache_outside_the_network_gets_real_tensors(mps, fix, x, reads_values):
    fix()

    @functools.cache
    def mask(width, device):
        made = torch.zeros(width, device=device)
        made[1:] = 2
        return made

    def masks(_, out):
        masked = out * mask(out.shape[-1], out.device)
        return masked * float(out.max()) if reads_values else masked

    assert worst_error(*pair(mps, masks), x, mps) < TOLERANCE
    assert mask(8, torch.empty(0, device=mps).device).tolist() == [0] + [2] * 7


def test_a_network_that_notes_its_inputs_size_is_traced_once_and_checked_once(mps, fix, x, monkeypatch):
    class Noting(Network):
        def forward(self, x):
            self.size = x.shape[2:]
            return super().forward(x)

    fix()
    stock, traced, fuse = Noting().eval(), [], graphs.fuse_network
    ported = mps_ports.port(copy.deepcopy(stock)).to(mps)
    monkeypatch.setattr(graphs, "fuse_network", lambda *call: traced.append(call[1][0].device.type) or fuse(*call))
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert (traced, ported.size) == (["mps", "cpu"], (4, 6, 8))


def test_a_network_that_is_edited_after_each_call_stops_being_traced(mps, fix, x, monkeypatch):
    fix()
    (stock, ported), traced, fuse = pair(mps), [], graphs.fuse_network
    monkeypatch.setattr(graphs, "fuse_network", lambda *call: traced.append(call[1][0].is_cpu) or fuse(*call))
    for ported.step in range(10):
        with torch.no_grad():
            assert relative_error(ported(x.to(mps)), stock(x)) < TOLERANCE
    assert traced.count(False) == inference._MAX_EDITS
    worst_error(stock, ported, x, mps)
    assert traced.count(False) == inference._MAX_EDITS + 1


def test_a_network_that_is_not_fused_is_not_traced_at_each_call(mps, fix, x, monkeypatch):
    fix()
    stock, ported = pair(mps, counts_its_calls)
    worst_error(stock, ported, x, mps)
    monkeypatch.setattr(graphs, "fuse_network", lambda *_: pytest.fail("It was traced again."))
    assert worst_error(stock, ported, x, mps) < TOLERANCE


def test_a_graph_with_a_missing_operator_is_tried_once(simulate, mps, fix, x, fallbacks, monkeypatch):
    simulate("2.7")
    fix()

    def pools_what_it_has_changed(network, out):
        out[:, 0] += 1
        return network.down[3](out)

    stock, ported = pair(mps, pools_what_it_has_changed)
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert "NotImplementedError" in fallbacks[WORK][0]
    calls, run = [], FusedNetwork.__call__
    monkeypatch.setattr(FusedNetwork, "__call__", lambda *call, **options: calls.append(1) or run(*call, **options))
    worst_error(stock, ported, x, mps)
    assert len(calls) == 3 * 2  # These are the two parts, in each of three calls.


def test_a_hook_is_called_and_the_other_parts_are_fused(mps, fix, x):
    fix()
    (stock, ported), seen = pair(mps), []
    ported.down[1].register_forward_hook(lambda *call: seen.append(call[2].shape))
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert seen == [(2, 4, 4, 6, 8)] * 3
    assert "port fast path: Inference with Sequential" in mps_ports.status()


def test_hidden_randomness_fails_the_parity_check(mps, fix, x, fallbacks):
    fix()
    ported = pair(mps, lambda _, out: out * int.from_bytes(os.urandom(4)))[1]
    with torch.no_grad():
        assert not torch.equal(ported(x.to(mps)), ported(x.to(mps)))
    assert fallbacks[WORK] == ["it gives other results than upstream's code"]


@pytest.fixture
def in_new_process(mps, fix, x, monkeypatch, tmp_path):
    """Return a function that predicts as a new process would, and says whether the parity check ran."""
    fix()
    monkeypatch.setenv("MPS_PORTS_SAVE_CHOICES", "1")
    monkeypatch.setenv("MPS_PORTS_CACHE", str(tmp_path))
    checks, check = [], graphs._check
    monkeypatch.setattr(graphs, "_check", lambda *call: checks.append(call) or check(*call))

    @torch.no_grad()
    def predict(extra=None, scale=1.0):
        monkeypatch.setattr(parity, "_verdicts", weakref.WeakKeyDictionary())
        checks.clear()
        pair(mps, extra)[1](x.to(mps), scale)
        return bool(checks)

    return predict


def test_a_later_process_repeats_the_parity_check_only_for_other_code_or_another_graph(in_new_process, tmp_path):
    assert [in_new_process(), in_new_process()] == [True, False]
    assert [in_new_process(scale=2.0), in_new_process(scale=2.0), in_new_process()] == [True, False, False]
    for file in (tmp_path / "checks").iterdir():
        file.write_bytes(b"")
    assert [in_new_process(), in_new_process()] == [True, False]


def test_a_saved_check_does_not_cover_code_that_a_trace_misses(in_new_process, fallbacks):
    """Both functions give the same graph."""
    assert in_new_process(lambda _, out: out)
    assert not fallbacks
    for _ in range(2):
        assert in_new_process(lambda _, out: 2 * out if type(out) is torch.Tensor else out)
        assert fallbacks.pop(WORK) == ["it gives other results than upstream's code"]


@pytest.mark.parametrize("zeros", ["input", "gate"])
def test_zeros_do_not_hide_noise_from_the_parity_check(mps, fix, x, fallbacks, zeros):
    class Noisy(Network):
        def forward(self, x):
            return super().forward(x) + self.gate * x * np.random.default_rng().random()

    fix()
    network = Noisy().eval()
    network.gate = nn.Parameter(torch.tensor(float(zeros != "gate")))
    with torch.no_grad():
        mps_ports.port(network).to(mps)(x.to(mps) * (zeros != "input"))
    assert fallbacks["port", "Inference with Noisy"] == ["it gives other results than upstream's code"]
    assert network.gate.item() == (zeros != "gate")


def test_a_conjugate_is_not_taken_for_its_argument(mps, fix, x, fallbacks):
    fix()
    stock, ported = pair(mps, lambda _, out: torch.complex(out, 2 * out).conj().imag)
    assert worst_error(stock, ported, x, mps) < TOLERANCE
    assert fallbacks[WORK] == ["it takes a complex conjugate"]


def test_the_parity_check_compares_imaginary_parts():
    with pytest.raises(parity.OtherResults):
        parity.require_parity(lambda: torch.tensor(1j), lambda: torch.tensor(1j).conj(), 1e-5, torch.device("cpu"))


@torch.no_grad()
def test_calls_that_update_statistics_keep_the_graph(mps, fix, x, monkeypatch):
    fix()
    stock, ported = pair(mps)
    ported(x.to(mps))
    monkeypatch.setattr(inference._Graphs, "_take_snapshot", lambda *_: pytest.fail("It started again."))
    for network, given in ((stock, x), (ported, x.to(mps))):
        network.down[1].train()
        network(given)
        network.eval()
    assert worst_error(stock, ported, x, mps) < TOLERANCE


def test_nested_results_keep_their_form(mps, fix, x):
    fix()
    stock, ported = pair(mps, lambda _, out: {"maps": (out, out.sigmoid()), "size": out.shape[2:], "name": "a"})
    with torch.no_grad():
        results, expected = [ported(x.to(mps)) for _ in range(3)], stock(x)
    for result in results:
        assert (result["size"], type(result["size"]), result["name"]) == (expected["size"], torch.Size, "a")
        assert max(map(relative_error, result["maps"], expected["maps"])) < TOLERANCE


def test_ever_new_shapes_stop_being_traced(mps, fix, monkeypatch):
    fix()
    monkeypatch.setattr(inference, "_MAX_GRAPHS", 2)
    (stock, ported), traced, fuse = pair(mps), [], graphs.fuse_network
    monkeypatch.setattr(graphs, "fuse_network", lambda *call: traced.append(call[1][0]) or fuse(*call))
    for width in (2, 4, 6, 8, 10, 10):
        x = torch.randn(1, 1, 2, 2, width)
        with torch.no_grad():
            assert relative_error(ported(x.to(mps)), stock(x)) < TOLERANCE
    assert [each.shape[-1] for each in traced if not each.is_cpu] == [2, 4, 10]


def test_what_is_saved_needs_nothing_of_ours(mps, fix, x):
    fix()
    stock, ported = pair(mps)
    worst_error(stock, ported, x, mps)
    torch.testing.assert_close(ported.state_dict(), stock.state_dict(), rtol=0, atol=0, check_device=False)
    torch.save(ported, file := io.BytesIO())
    assert b"mps_ports" not in file.getvalue() + pickle.dumps(ported.down)
    assert mps_ports.port(ported) is ported
    assert worst_error(stock, copy.deepcopy(ported), x, mps) < TOLERANCE


def test_a_layer_that_is_parametrized_later_is_fused_and_can_be_copied(mps, fix, x, fallbacks):
    fix()
    stock, ported = pair(mps)
    for network in (stock, ported):
        parametrizations.weight_norm(network.down[0])
    assert worst_error(stock, copy.deepcopy(ported), x, mps) < TOLERANCE
    assert not fallbacks


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["jit.script", "fx.symbolic_trace"])
def test_torchs_tools_take_a_ported_network(x, tool):
    if not hasattr(torch.jit, "script"):
        pytest.skip("needs TorchScript")
    stock = Network().down.eval()
    ported = mps_ports.port(copy.deepcopy(stock))
    classes = list(map(type, ported.modules()))
    assert worst_error(stock, operator.attrgetter(tool)(torch)(ported), x, "cpu") < TOLERANCE
    assert list(map(type, ported.modules())) == classes


def test_a_graph_module_can_still_be_pickled(x):
    stock = Network().down.eval()
    ported = mps_ports.port(torch.fx.symbolic_trace(copy.deepcopy(stock)))
    assert worst_error(stock, pickle.loads(pickle.dumps(ported)), x, "cpu") < TOLERANCE


def test_wrong_input_gets_the_networks_own_error(mps, fix, fallbacks):
    fix()
    with torch.no_grad(), pytest.raises(RuntimeError, match="to have 1 channels, but got 3"):
        pair(mps)[1](torch.randn(1, 3, 4, 4, 4, device=mps))
    assert not fallbacks
    with pytest.raises(TypeError, match="not dict"):
        mps_ports.port({})
