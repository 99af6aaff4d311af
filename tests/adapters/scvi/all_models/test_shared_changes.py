"""The fused likelihoods, the choice of a device, and what is left once the patch is undone."""

import pytest
import scvi
import torch
from scvi.distributions import NegativeBinomial, NegativeBinomialMixture, ZeroInflatedNegativeBinomial

import mps_ports
import mps_sim
from helpers import python_with_mps, relative_error, with_gradients
from scvi_models import MODELS

LIKELIHOODS = {
    "nb": lambda mu, theta, logits: NegativeBinomial(mu=mu * logits.sigmoid(), theta=theta),
    "zinb": lambda mu, theta, logits: ZeroInflatedNegativeBinomial(mu=mu, theta=theta, zi_logits=logits),
    "mixture": lambda mu, theta, logits: NegativeBinomialMixture(mu, 3 * mu, theta, logits),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_likelihood_and_its_gradients_are_upstreams_in_float64(mps, name):
    counts = torch.poisson(8 * torch.rand(30, 40) ** 3)
    parameters = 6 * torch.rand(30, 40) + 0.01, torch.logspace(-1, 3, 40), 3 * torch.randn(30, 40)

    def log_prob(*parameters, scale=1):
        return LIKELIHOODS[name](*(scale * tensor for tensor in parameters)).log_prob(counts.to(parameters[0]))

    expected = with_gradients(log_prob, *(tensor.double() for tensor in parameters))
    with mps_ports.patch("scvi"):
        actual = with_gradients(log_prob, *parameters, device=mps)
        wrong = log_prob(*(tensor.to(mps) for tensor in parameters), scale=1.001)
    assert max(map(relative_error, actual, expected)) < 1e-6 < relative_error(wrong, expected[0])


def test_the_zero_inflated_likelihood_is_one_kernel_each_way(simulate, mps):
    mu, theta, logits = (torch.ones(4, 5, device=mps, requires_grad=True) for _ in range(3))
    with mps_ports.patch("scvi"):
        LIKELIHOODS["zinb"](mu, theta, logits).log_prob(mu.detach())
        with mps_sim.count() as counts:
            LIKELIHOODS["zinb"](mu, theta, logits).log_prob(mu.detach()).sum().backward()
    assert counts["kernel"] == {"negative_binomial_forward": 1, "negative_binomial_backward": 1}


def test_a_mean_of_zero_keeps_a_count_possible(mps):
    counts, zeros = torch.tensor([0.0, 2.0]), torch.zeros(2)
    expected = NegativeBinomial(mu=zeros, theta=zeros + 3).log_prob(counts)
    with mps_ports.patch("scvi"):
        actual = NegativeBinomial(mu=zeros.to(mps), theta=zeros.to(mps) + 3).log_prob(counts.to(mps))
    assert relative_error(actual, expected) < 1e-6


def test_on_the_cpu_the_patch_changes_no_result():
    def latent():
        torch.manual_seed(0)
        model = MODELS["SCVI"].build(scvi.model.SCVI)
        model.train(2, accelerator="cpu", shuffle_set_split=False)
        assert model.device.type == "cpu"
        return model.get_latent_representation()

    expected = latent()
    with mps_ports.patch("scvi"):
        assert (latent() == expected).all()


def test_sparse_minibatches_are_loaded_dense(simulate):
    simulate("2.7")
    with mps_ports.patch("scvi"):
        model = MODELS["SCVI"].build(scvi.model.SCVI)
        model.train(1, load_sparse_tensor=True, fused=False)
    assert model.device.type == "mps"


def test_undoing_the_patch_takes_the_samplers_away_again(simulate, mps):
    simulate("2.11")
    distribution = NegativeBinomial(mu=torch.ones(3, device=mps), theta=torch.ones(3, device=mps))
    for _ in range(2):
        with mps_ports.patch("scvi"):
            assert torch.poisson(distribution.mu).is_mps
            distribution.sample()
        with pytest.raises(NotImplementedError):
            torch.poisson(distribution.mu)
        # Upstream must go back to its own detour over the CPU.
        assert distribution.sample().shape == (3,)


@pytest.mark.slow
@pytest.mark.parametrize(
    "first", ["cell2location", "mps_ports.scvi._cell2location.models", "mps_ports.scvi._cell2location.pyro_models"]
)
def test_cell2location_is_imported_and_patched_only_when_the_program_asks(tmp_path, first):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys, mps_ports\nmps_ports.patch('scvi')\nprint('cell2location' in sys.modules)\nimport {first}\n"
        "from cell2location.models import Cell2location\nprint(Cell2location.__name__)"
    )
    done = python_with_mps(script)
    assert done.stdout.split() == ["False", "Cell2locationMPS"], done.stderr
