"""What each release refuses, and where it is silently wrong."""

import pytest
import torch
import torch.nn.functional as F

import mps_sim
from mps_sim._refusals import REFUSALS
from mps_sim._silent_bugs import SILENT_BUGS

RELEASES = range(7, 17)


def ones(*shape, dtype=torch.float32, grad=False):
    return torch.ones(shape, dtype=dtype, device="mps", requires_grad=grad)


def longs(*shape):
    return ones(*shape, dtype=torch.int64)


def scatter(values, reduce):
    return values.scatter_reduce(0, longs(2), values, reduce)


def vision(name):
    return getattr(pytest.importorskip("torchvision").ops, name)


def batch_norm(x):
    F.batch_norm(x, None, None, ones(3, grad=True), training=True).sum().backward()


def roi_backward(name):
    boxes = torch.tensor([[0.0, 0, 0, 2, 2]]).half().to("mps")
    vision(name)(ones(1, 4, 4, 4, dtype=torch.float16, grad=True), boxes, 2).sum().backward()


def failing_releases(simulate, call, error, text):
    failing = []
    for minor in RELEASES:
        simulate(f"2.{minor}")
        try:
            call()
        except (RuntimeError, TypeError) as raised:
            if isinstance(raised, error) and text in str(raised):
                failing.append(minor)
    return failing


MISSING = {
    "max_pool3d_with_indices": (lambda: F.max_pool3d(ones(1, 1, 2, 2, 2), 2), 8),
    "upsample_trilinear3d": (lambda: F.interpolate(ones(1, 1, 2, 2, 2), scale_factor=2, mode="trilinear"), 7),
    "_standard_gamma": (lambda: torch._standard_gamma(ones(2)), 11),
    "_convert_indices_from_coo_to_csr": (lambda: torch._convert_indices_from_coo_to_csr(longs(2), 2), 16),
    "deform_conv2d": (lambda: vision("deform_conv2d")(ones(1, 1, 2, 2), ones(1, 2, 2, 2), ones(1, 1, 1, 1)), 7),
    "_deform_conv2d_backward": (
        lambda: (
            vision("deform_conv2d")(ones(1, 1, 2, 2, grad=True), ones(1, 2, 2, 2), ones(1, 1, 1, 1)).sum().backward()
        ),
        16,
    ),
}


@pytest.mark.parametrize("name", MISSING)
def test_missing_operators(simulate, name):
    call, last = MISSING[name]
    first = 8 if name == "_deform_conv2d_backward" else 7
    assert failing_releases(simulate, call, NotImplementedError, f"::{name}") == list(range(first, last + 1))
    if last < 16:
        assert call().is_mps


def test_dropout_runs_in_every_release(simulate):
    def drop():
        x = ones(200, grad=True)
        out = F.dropout(x, 0.75)
        assert out.unique().tolist() == [0, 4]
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)

    assert failing_releases(simulate, drop, RuntimeError, "") == []


def test_torchvision_nms_waits_for_the_host():
    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]], device="mps")
    with mps_sim.count() as counts:
        kept = vision("nms")(boxes, torch.tensor([0.1, 0.9, 0.5], device="mps"), 0.5)
    assert kept.tolist() == [1, 2]
    assert counts["sync"] == {"torchvision::nms": 1}


def test_fallback_is_counted(simulate, monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    simulate("2.11")
    monkeypatch.undo()
    with mps_sim.count() as counts:
        assert torch._standard_gamma(ones(2)).is_mps
    assert counts["via_cpu"] == counts["sync"] == {"aten::_standard_gamma": 1}


def test_operators_that_a_mac_always_runs_on_the_cpu(simulate):
    simulate("2.7")
    with mps_sim.count() as counts:
        assert torch.linalg.svd(ones(3, 3)).S.is_mps
    assert counts["via_cpu"] == {"aten::linalg_svd": 1}


# Some of the error's text, a call, and the first and last release that raise it.
REFUSED = [
    ("ConvTranspose 3D is", lambda: F.conv_transpose3d(ones(1, 1, 2, 2, 2), ones(1, 1, 1, 1, 1)), 7, 7),
    ("BF16 or FP16", lambda: F.conv_transpose3d(ones(1, 1, 2, 2, 2).half(), ones(1, 1, 1, 1, 1).half()), 8, 16),
    ("torch.int64", lambda: scatter(longs(2), "amax"), 7, 12),
    ("torch.int32", lambda: scatter(longs(2).int(), "amin"), 7, 12),
    ("index_reduce for", lambda: longs(2).index_reduce(0, longs(2), longs(2), "amax"), 12, 16),
    ("divisible", lambda: F.adaptive_avg_pool2d(ones(1, 1, 5, 5), 2), 7, 15),
    ("Border", lambda: F.grid_sample(ones(1, 1, 2, 2), ones(1, 1, 1, 2), "bilinear", "border", False), 7, 10),
    ("Bicubic", lambda: F.grid_sample(ones(1, 1, 2, 2), ones(1, 1, 1, 2), "bicubic", "zeros", False), 7, 10),
    ("support linear", lambda: F.linear(longs(2, 2), longs(2, 2)), 7, 16),
    ("support addmm", lambda: torch.addmm(longs(2), longs(2, 2), longs(2, 2)), 7, 8),
    ("baddbmm", lambda: torch.baddbmm(longs(2), longs(1, 2, 2), longs(1, 2, 2)), 7, 10),
    ("sparse_grad", lambda: ones(2).gather(0, longs(1), sparse_grad=True), 7, 12),
    ("MPS Tensor to float64", lambda: ones(2).to("cpu", torch.float64), 13, 13),
    *(
        (f"support {name} backward", lambda name=name: roi_backward(name), 7, 16)
        for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
    ),
]


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("text", "call", "first", "last"), REFUSED, ids=[row[0] for row in REFUSED])
def test_refusals_inside_kernels(simulate, text, call, first, last):
    assert failing_releases(simulate, call, Exception, text) == list(range(first, last + 1))


def conv_weight_gradient(batch):
    F.conv1d(ones(batch, 1, 1), ones(1, 1, 1, grad=True)).sum().backward()


def product_into(out):
    torch.mm(ones(2, 2), ones(2, 2), out=out)


# The issue's number, a call that meets the bug, its nearest harmless twin, and the releases affected.
BUGS = [
    (132605, lambda: ones(3).expand(2, 3).lgamma(), lambda: ones(2, 3).lgamma(), 7, 11),
    (193487, lambda: ones(16, 32_767) @ ones(32_767, 16), lambda: ones(15, 32_767) @ ones(32_767, 16), 7, 13),
    (
        193487,
        lambda: F.linear(ones(16, 32_767), ones(16, 32_767), ones(16)),
        lambda: F.linear(ones(16, 32_766), ones(16, 32_766), ones(16)),
        *(7, 13),
    ),
    (195163, lambda: ones(2, 16, 32_767) @ ones(2, 32_767, 16), lambda: ones(2, 16, 9) @ ones(2, 9, 16), 7, 16),
    (
        195163,
        lambda: ones(1).baddbmm(ones(1, 16, 32_767), ones(1, 32_767, 16)),
        lambda: ones(1).baddbmm(ones(1, 16, 9), ones(1, 9, 16)),
        *(7, 16),
    ),
    (193385, lambda: product_into(ones(2, 2, 2)[1]), lambda: product_into(ones(2, 2, 2)[0]), 7, 13),
    (180236, lambda: ones(1).expand(2, 2) @ ones(2, 2), lambda: ones(2, 2).expand(3, 2, 2).bmm(ones(3, 2, 2)), 7, 11),
    (180201, lambda: ones(2, 2) @ ones(2).expand(2, 2), lambda: ones(2, 2) @ ones(2, 2).T, 12, 16),
    (
        163327,
        lambda: ones(2, 2)[1].scatter_add_(0, longs(1), ones(1)),
        lambda: ones(2, 2)[1].scatter_add(0, longs(1), ones(1)),
        *(7, 12),
    ),
    (
        176159,
        lambda: ones(2, 2).T.index_add_(0, longs(1), ones(1, 2)),
        lambda: ones(2, 2).index_add_(0, longs(2), ones(2, 2).T),
        *(7, 13),
    ),
    (161640, lambda: F.linear(ones(2, 2), ones(4, 2)[::2]), lambda: F.linear(ones(2, 2), ones(4, 2)[2:]), 8, 8),
    (178079, lambda: ones(10**6)[ones(10**6) > 0], lambda: ones(9)[ones(9) > 0], 7, 11),
    (178079, lambda: ones(1).masked_select(ones(10**6) > 0), lambda: ones(1).masked_select(ones(9) > 0), 7, 11),
    (
        192212,
        lambda: F.conv2d(ones(1, 2, 3, 3), ones(2, 2, 2, 2).transpose(0, 1)),
        lambda: F.conv2d(ones(1, 2, 3, 3), ones(2, 2, 2, 2).to(memory_format=torch.channels_last)),
        *(7, 16),
    ),
    (
        169342,
        lambda: F.conv2d(ones(2, 4, 3, 3).chunk(2, 1)[1], ones(1, 2, 1, 1)),
        lambda: F.conv2d(ones(4, 2, 3, 3).chunk(2, 0)[1], ones(1, 2, 1, 1)),
        *(7, 16),
    ),
    (96225, lambda: conv_weight_gradient(65_536), lambda: conv_weight_gradient(65_535), 7, 16),
    (197715, lambda: ones(2).to("cpu", torch.float64), lambda: ones(2).cpu().double(), 14, 16),
    (189563, lambda: ones(2).to("cpu", torch.int32), lambda: torch.ones(2).to("mps", torch.int32), 7, 13),
    (139550, lambda: torch.ones(2).to("mps", non_blocking=True), lambda: ones(2).to("cpu", non_blocking=True), 7, 16),
    (165267, lambda: ones(2, 3)[1].normal_(), lambda: ones(2, 3).normal_(), 7, 9),
    (150967, lambda: ones(2, 2).T.where(ones(2) > 0, 0), lambda: ones(2).expand(2, 2).where(ones(2) > 0, 0), 8, 8),
    (131736, lambda: F.softplus(ones(2, 3).T), lambda: F.softplus(ones(2, 3)), 7, 14),
    (
        175189,
        lambda: batch_norm(ones(2, 4, 4, 3).permute(0, 3, 1, 2)),
        lambda: batch_norm(ones(2, 3, 4, 4)),
        *(7, 13),
    ),
    (
        189495,
        lambda: F.linear(ones(65_537, 1, 2), ones(2, 2), ones(2)),
        lambda: F.linear(ones(65_537, 2), ones(2, 2), ones(2)),
        *(12, 13),
    ),
    (196203, lambda: scatter(ones(2) * torch.nan, "amax"), lambda: scatter(ones(2), "amax"), 13, 15),
    (187976, lambda: longs(9).amax(), lambda: longs(9).int().amax(), 13, 13),
    (175187, lambda: ones(9)[::2].argsort(), lambda: ones(9).argsort(), 7, 13),
    (155560, lambda: longs(257).sort(), lambda: longs(256).sort(), 7, 13),
    (
        194922,
        lambda: F.pad(ones(1, 1, 1, 256, 256), [0] * 5 + [1]),
        lambda: F.pad(ones(1, 1, 256, 256), [1] * 6),
        7,
        16,
    ),
    (183631, lambda: ones(8).bool()[1:].fill_(True), lambda: ones(8).bool()[4:].fill_(True), 12, 12),
    (182822, lambda: ones(2).bool() & ones(2).bool()[1], lambda: ones(2).bool() & ones(2).bool()[1:], 7, 12),
    (193057, lambda: ones(2) * torch.ones(2)[1], lambda: ones(2) * torch.ones(2)[0], 7, 13),
    (94757, lambda: (longs(2) << 25) // 3, lambda: (longs(2) << 24) % 3, 7, 7),
    (195595, lambda: (longs(2) << 25).unique(return_inverse=True), lambda: (longs(2) << 25).unique(), 7, 16),
]


@pytest.mark.parametrize(("issue", "call", "twin", "first", "last"), BUGS, ids=[str(row[0]) for row in BUGS])
def test_silent_bugs(simulate, issue, call, twin, first, last):
    def both():
        try:
            twin()
        except RuntimeError as error:
            pytest.fail(f"The harmless call was refused: {error}")
        call()

    link = f"https://github.com/pytorch/pytorch/issues/{issue}"
    assert failing_releases(simulate, both, mps_sim.SilentBugError, link) == list(range(first, last + 1))
    simulate(f"2.{first}", silent_bugs=False)
    call()


@pytest.mark.parametrize(
    ("macos", "issues"),
    [
        ("13", {193385, 176159, 165267, 131736, 150967}),
        ("14.7.1", {193385, 176159, 165267, 131736}),
        ("15", {180236, 161640}),
        ("26.3", {180236, 161640}),
        ("26.4", {161640}),
        ("27", {180236, 161640}),
    ],
)
def test_each_macos_has_its_own_bugs(simulate, macos, issues):
    simulate("2.8", macos=macos)
    for issue, call, *_ in BUGS:
        if issue in issues | {163327}:
            with pytest.raises(mps_sim.SilentBugError):
                call()
        elif issue in (193385, 176159, 165267, 131736, 150967, 180236, 161640):
            call()
    assert torch.backends.mps.is_macos_or_newer(26, 4) == (macos in ("26.4", "27"))
    assert torch.backends.mps.is_macos_or_newer(15, 0) == (macos >= "15")


@pytest.mark.parametrize(
    ("release", "macos", "error", "text"),
    [
        ("2.11", "16", ValueError, "no macOS 16"),
        ("2.11", "Sonoma", ValueError, "no macOS Sonoma"),
        ("2.11", 14, TypeError, "as a string"),
        ("2.9", "13.6", ValueError, "needs macOS 14"),
        ("2.16", "14", ValueError, "needs macOS 15"),
    ],
)
def test_an_impossible_macos_is_named(release, macos, error, text):
    with pytest.raises(error, match=text):
        mps_sim.install(release, macos=macos)


def test_a_reduction_past_four_billion_elements(simulate):
    simulate("2.14")
    with pytest.raises(mps_sim.SilentBugError, match="194082"):
        ones(1).expand(2**32 + 1).sum()


def test_every_rule_has_a_case():
    assert (len(REFUSED), len(BUGS) + 1) == (len(REFUSALS), len(SILENT_BUGS))


@pytest.mark.parametrize(("release", "error"), [("2.6", ValueError), ("latest", ValueError), (2.1, TypeError)])
def test_an_unknown_release_is_named(release, error):
    with pytest.raises(error, match=str(release)):
        mps_sim.install(release)
