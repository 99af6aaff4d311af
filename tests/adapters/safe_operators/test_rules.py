"""Every rule of the simulator has a cure that gives the CPU's result, or a reason why it has none."""

import functools

import pytest
import torch
import torch.nn.functional as F

import mps_sim
from mps_ports._core.on_import import catch_up
from mps_ports._core.safe_operators import products, safe_operators
from mps_sim._refusals import REFUSALS
from mps_sim._silent_bugs import SILENT_BUGS

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

RELEASES = range(7, 17)
LONG = 32_769


class Inputs:
    """The same inputs for each device. They are small whole numbers, so sums are exact in any order."""

    def __init__(self, device):
        self.device, self._generator = device, torch.Generator().manual_seed(0)

    def __call__(self, *shape, dtype=torch.float32, high=4):
        return torch.randint(-high, high, shape, generator=self._generator).to(dtype).to(self.device)

    def longs(self, *shape, high=4):
        return self(*shape, dtype=torch.int64, high=high)

    def wide(self, *shape):
        """Return int64 values whose high halves have ties, and whose low halves take any value."""
        return self.longs(*shape, high=2) * 2**32 + self.longs(*shape, high=2**31)

    def index(self, *shape, size):
        return self.longs(*shape, high=size).abs().clamp(max=size - 1)


def with_gradients(function, *inputs):
    out = function(*(x.requires_grad_() for x in inputs))
    weights = (torch.arange(out.numel()) % 5).view(out.shape).to(out.dtype).to(out.device)
    return [out, *torch.autograd.grad(out, inputs, weights)]


def transposed(x, dtype=torch.float32):
    def convolve(*tensors, **options):
        return with_gradients(lambda *leaves: F.conv_transpose3d(*leaves, **options), *tensors)

    plain = convolve(x(2, 2, 3, 2, 3, dtype=dtype, high=2), x(2, 3, 2, 2, 2, dtype=dtype, high=2), stride=2)
    options = {"stride": (2, 1, 1), "padding": (1, 0, 1), "output_padding": 1, "groups": 2, "dilation": (1, 2, 2)}
    return plain, convolve(*(x(*s, dtype=dtype, high=2) for s in [(1, 2, 3, 2, 3), (2, 1, 3, 2, 2), [2]]), **options)


def scatters(own, source, index, *reductions):
    calls = [(reduce, {"include_self": flag}) for reduce in reductions for flag in (True, False)]
    return [own.clone().scatter_reduce_(1, index, source, reduce, **options) for reduce, options in calls]


def with_nan(values):
    return values.masked_fill(values == 3, torch.nan)


def masks(x):
    values, mask = x(2, 1000, 501), x(1000, 501) > 2
    both = mask.expand(2, -1, -1)
    scalar, on_device, rows = (values.clone() for _ in range(3))
    scalar[both], on_device[both], rows[both] = 7, x(), values[both] * 2
    other_axes = x(2, 2, 1000, 501)[[1, 0], :][:, both]
    return scalar, on_device, rows, other_axes, with_gradients(lambda leaf: leaf[both], values)


def sampled_in_place(x):
    fills = [("normal_", 9, 1), ("uniform_", 1, 2), ("bernoulli_", 1.0), ("random_", 1, 5), ("exponential_", 1e-3)]
    memory = torch.zeros(len(fills), 6, 4, device=x.device)
    for matrix, (name, *settings) in zip(memory, fills, strict=True):
        getattr(matrix[:2, ::2], name)(*settings)
        getattr(matrix[3:], name)(*settings)
    return memory > 0


def into_views(x, write):
    """Write into a view with an offset and into a transposed one, and return all of their memory."""
    memory = x(3, 4, 4)
    write(memory[1])
    write(memory[2].T)
    return memory


def products_into_views(x):
    writes = [
        lambda out: torch.mm(x(4, 3), x(3, 4), out=out),
        lambda out: out.addmm_(x(4, 3), x(3, 4), beta=2),
        lambda out: torch.addmm(x(4), x(4, 3), x(3, 4), out=out),
        lambda out: torch.bmm(x(1, 4, 3), x(1, 3, 4), out=out[None]),
        lambda out: out[None].baddbmm_(x(1, 4, 3), x(1, 3, 4), alpha=3),
    ]
    return [into_views(x, write) for write in writes]


def scatters_into_views(x):
    index = x.index(1, 4, size=4)
    writes = [
        lambda out: out.scatter_add_(0, index, x(1, 4)),
        lambda out: out.scatter_(0, index, x(1, 4)),
        lambda out: out.scatter_(0, index, 7),
        lambda out: out.scatter_reduce_(0, index, x(1, 4), "amax", include_self=False),
        lambda out: torch.scatter(x(4, 4), 0, index, 7, out=out),
    ]
    return [into_views(x, write) for write in writes]


def broadcast_products(x):
    leaves = [x(2, 5, 3).requires_grad_(), x(4, 3).requires_grad_(), x(2, 3, 4).requires_grad_()]
    return [
        torch.autograd.grad(F.linear(*leaves[:2], x(4)).sum() + (leaves[0] @ leaves[2]).sum(), leaves),
        F.linear(x(3).expand(5, 3), x(4, 3), x(4)),
        x(5, 4).addmm_(x(5, 3), x(3, 1).expand(3, 4), alpha=2),
        torch.baddbmm(x(4), x(2, 1, 3).expand(2, 5, 3), x(2, 3, 4)),
    ]


def roi(name):
    def case(x):
        pool = getattr(pytest.importorskip("torchvision").ops, name)
        boxes = torch.tensor([[0.0, 0, 0, 2, 2]]).half().to(x.device)
        return with_gradients(lambda images: pool(images, boxes, 2), x(1, 4, 4, 4).half())

    return case


def grid_sample(mode, padding):
    return lambda x: [F.grid_sample(x(1, 2, 4, 5), x(1, 3, 6, 2) / 2.5, mode, padding, flag) for flag in (True, False)]


def huge(x):
    """The CPU's own result would take as long again."""
    if x.device == "cpu":
        return torch.tensor(True)
    return torch.ones(1, dtype=torch.uint8, device=x.device).expand(2**16 + 1, 2**16).amax() == 1


# For each rule, by its first operator and some of its message, a function that meets it and returns tensors.
CASES = {
    ("convolution", "ConvTranspose 3D is"): transposed,
    ("convolution", "BF16 or FP16"): lambda x: transposed(x, torch.float16),
    ("scatter_reduce", "torch.int64"): lambda x: scatters(
        x.wide(3, 9), x.wide(4, 14), x.index(2, 12, size=7), "amax", "amin"
    ),
    ("scatter_reduce", "torch.int32"): lambda x: scatters(
        *((x(*shape, high=2).int() * 2**30 + x(*shape, high=2**17).int()) for shape in ((3, 9), (4, 14))),
        *(x.index(2, 12, size=7), "amax", "amin"),
    ),
    ("index_reduce", "torch.long"): lambda x: [
        x.longs(2, 5).index_reduce(1, x.index(6, size=4), x.longs(2, 6), reduce, include_self=flag)
        for reduce in ("amax", "amin", "prod", "mean")
        for flag in (True, False)
    ],
    ("_adaptive_avg_pool2d", "divisible"): lambda x: with_gradients(
        lambda images: F.adaptive_avg_pool2d(images, (3, 7)), x(2, 2, 8, 5)
    ),
    ("grid_sampler_2d", "Border"): grid_sample("bilinear", "border"),
    ("grid_sampler_2d", "Bicubic"): grid_sample("bicubic", "zeros"),
    ("linear", "non-float"): lambda x: F.linear(x.longs(2, 3, 4), x.longs(5, 4), x.longs(5)),
    ("addmm", "non-float"): lambda x: x.longs(2, 4).addmm_(x.longs(2, 3), x.longs(3, 4), beta=2, alpha=3),
    ("addbmm", "non-float"): lambda x: [
        add(x.longs(4), x.longs(2, 5, 3), x.longs(2, 3, 4), beta=2) for add in (torch.addbmm, torch.baddbmm)
    ],
    ("copy_", "to float64"): lambda x: x(5).to("cpu", torch.float64),
    **{
        (f"_{name}_backward", "float16"): roi(name) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
    },
    ("lgamma", "132605"): lambda x: [
        with_gradients(lambda values: values.T.lgamma() + values.T.polygamma(1), x(3, 4) + 5),
        (x(3, 4) + 5).T.digamma_(),
    ],
    ("mm", "193487"): lambda x: [
        with_gradients(torch.mm, x(LONG, 16), x(16, 16))[2],
        torch.mm(x(16, LONG), x(LONG, 17), out=x(0)),
    ],
    ("addmm", "193487"): lambda x: [
        torch.addmm(x(16) * torch.nan, x(16, LONG), x(LONG, 16), beta=0, alpha=2),
        F.linear(x(2, 8, LONG), x(16, LONG), x(16)),
    ],
    ("bmm", "195163"): lambda x: x(2, 16, LONG) @ x(2, LONG, 16),
    ("baddbmm", "195163"): lambda x: x(1, 16, 16).baddbmm_(x(1, 16, LONG), x(1, LONG, 16), beta=3),
    ("mm", "193385"): products_into_views,
    ("mm", "180236"): broadcast_products,
    ("mm", "180201"): broadcast_products,
    ("scatter", "163327"): scatters_into_views,
    ("index_add", "176159"): lambda x: into_views(
        x, lambda out: out.index_add_(0, x.index(6, size=4), x(6, 4), alpha=2)
    ),
    ("linear", "161640"): lambda x: with_gradients(
        lambda rows, weight: F.linear(rows.T, weight[::2]), x(3, 2), x(8, 3)
    ),
    ("index", "178079"): masks,
    ("masked_select", "178079"): lambda x: x(1001).masked_select(x(1000, 1001) > 2),
    ("convolution", "192212"): lambda x: with_gradients(
        lambda images, weight: F.conv2d(images, weight.transpose(0, 1)), x(1, 2, 4, 4), x(2, 3, 2, 2)
    ),
    ("convolution", "169342"): lambda x: F.conv2d(x(2, 4, 3, 3).chunk(2, 1)[1], x(1, 2, 2, 2)),
    ("convolution_backward", "96225"): lambda x: with_gradients(F.conv1d, x(65_537, 1, 2), x(2, 1, 1), x(2)),
    ("copy_", "197715"): lambda x: torch.zeros(2, 5, dtype=torch.float64).copy_(x(5)),
    ("copy_", "189563"): lambda x: x(5).to("cpu", torch.int32),
    ("copy_", "139550"): lambda x: torch.arange(5).to(x.device, non_blocking=True),
    ("normal_", "165267"): sampled_in_place,
    ("where", "150967"): lambda x: with_gradients(lambda values: values.T.where(x(3) > 0, 2), x(3, 4)),
    ("softplus", "131736"): lambda x: with_gradients(lambda values: F.softplus(values.T, 2), x(3, 4)),
    ("native_batch_norm_backward", "175189"): lambda x: with_gradients(
        lambda images, weight: F.batch_norm(images.permute(0, 3, 1, 2), None, None, weight, training=True),
        *(x(2, 4, 4, 3), x(3)),
    ),
    ("linear", "189495"): lambda x: with_gradients(F.linear, x(65_537, 1, 2), x(3, 2), x(3)),
    ("scatter_reduce", "196203"): lambda x: scatters(
        with_nan(x(3, 9)), with_nan(x(4, 14)), x.index(2, 12, size=7), "amax", "amin", "prod"
    ),
    ("amax", "187976"): lambda x: [x.wide(9, 9).amax(), x.wide(3, 9, 4).amin((0, -2)), x.wide(9, 3).amax(0, True)],
    ("sort", "175187"): lambda x: x(9, 14).T[::2].sort(dim=0, descending=True, stable=True),
    ("sort", "155560"): lambda x: [
        x.wide(300, 2).sort(dim=0, descending=True, stable=True),
        torch.sort(x.wide(300), out=(x.longs(0), x.longs(0))),
        x.longs(2, 300).argsort(stable=True),
    ],
    ("_unique2", "195595"): lambda x: (x.longs(4, 9) + 2**40).unique(return_inverse=True, return_counts=True),
    ("constant_pad_nd", "194922"): lambda x: [
        with_gradients(functools.partial(F.pad, pad=(1, 0, 0, 1, 1, 1), mode=mode), x(2, 1, 2, 255, 255))
        for mode in ("constant", "reflect", "replicate")
    ],
    ("fill_", "183631"): lambda x: [memory := x(9) > 0, memory[1:7].fill_(True)],
    ("sum", "194082"): huge,
}
NO_CURE = {
    ("gather", "sparse_grad"): "its gradient is a sparse tensor, which mps does not have before torch 2.9",
    ("offset_scalar", "193057"): "a cure would put Python into every addition and multiplication",
    ("bitwise_and", "182822"): "a cure would put Python into every operation on masks",
    ("floor_divide", "94757"): "only the values reveal it, so every division would wait for the host",
}
RULES = REFUSALS + SILENT_BUGS


def rules_of(key):
    return [rule for rule in RULES if key[0] in rule.operators.split() and key[1] in rule.message]


def test_each_rule_has_a_cure_or_a_reason():
    found = [rules_of(key) for key in CASES | NO_CURE]
    assert [rule.message for rule in RULES if [rule] not in found] == []
    assert len(found) == len(RULES)


@pytest.mark.parametrize(
    "key", [pytest.param(key, marks=[pytest.mark.slow] * (CASES[key] is huge)) for key in CASES], ids=" ".join
)
def test_the_cure_gives_the_cpus_result(simulate, key):
    (rule,), case = rules_of(key), CASES[key]
    if key[0] == "linear" and not hasattr(torch.library, "get_kernel"):
        pytest.skip("before torch 2.9, the simulator sees linear before a cure can")
    expected = case(Inputs("cpu"))
    affected = [minor for minor in RELEASES if rule.first <= minor <= rule.last]
    simulate(f"2.{affected[-1]}")
    with pytest.raises(rule.error) as raised:
        case(Inputs("mps"))
    assert str(raised.value) == rule.message
    is_large = key[1] in ("178079", "193487", "195163", "96225", "189495", "194922")
    for minor in affected[-1:] if case is huge else {affected[0], affected[-1]} if is_large else RELEASES:
        simulate(f"2.{minor}")
        with safe_operators(), mps_sim.count() as counts:
            catch_up()
            actual = case(Inputs("mps"))
        torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)
        assert not counts["via_cpu"]


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.amax, torch.amin])
@pytest.mark.parametrize("axes", [(), (0,), (-2,), (0, 1)])
def test_a_huge_reduction_is_put_together_from_halves(simulate, monkeypatch, reduce, axes):
    simulate("2.14")
    monkeypatch.setattr(products, "MOST_ELEMENTS", 20)
    x = torch.randn(3, 11, 4)
    with safe_operators(), mps_sim.count() as counts:
        actual = [reduce(x.to("mps"), axes, keepdim) for keepdim in (False, True)]
    torch.testing.assert_close(actual, [reduce(x, axes, keepdim) for keepdim in (False, True)], check_device=False)
    assert counts["launch"].total() > 10


def test_a_huge_bmm_is_put_together_from_halves(simulate, monkeypatch):
    simulate("2.14")
    monkeypatch.setattr(products, "MOST_ELEMENTS", 20)
    left, right = torch.randn(3, 7, 4), torch.randn(3, 4, 2)
    with safe_operators(), mps_sim.count() as counts:
        torch.testing.assert_close((left.to("mps") @ right.to("mps")).cpu(), left @ right)
    assert counts["launch"]["aten::bmm"] == 6


def test_the_backward_pass_of_a_macs_own_linear_is_split(simulate):
    """The simulator makes ``linear`` of other operators, so nothing else reaches this one."""
    simulate("2.11")
    x = Inputs("mps")
    rows, grad, weight = x(3, LONG // 3, 16), x(3, LONG // 3, 17), x(17, 16)
    leaves = [tensor.cpu().requires_grad_() for tensor in (rows, weight, x(17))]
    with safe_operators():
        actual = torch.ops.aten.linear_backward(rows, grad, weight, [True] * 3)
    torch.testing.assert_close(actual, torch.autograd.grad(F.linear(*leaves), leaves, grad.cpu()), check_device=False)
