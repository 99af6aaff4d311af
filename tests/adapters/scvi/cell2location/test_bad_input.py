import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Callback
from scipy import sparse

from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS, check_counts

MODELS = [Cell2locationMPS, RegressionModelMPS]
LAYOUTS = [np.asarray, sparse.csr_matrix, sparse.csc_matrix]
pytestmark = pytest.mark.filterwarnings("ignore:.*unnormalized count", "ignore:.*not unique", "ignore:.*Encountered")


def first_loss(model):
    torch.manual_seed(0)
    model.train(1)
    return model.history["elbo_train"].iloc[0, 0]


@pytest.mark.parametrize("cls", MODELS)
def test_any_kind_of_count_matrix_gives_the_same_loss(build, adata, cls):
    counts, expected = adata.X.toarray(), first_loss(build(cls))
    for layout, dtype in zip([*LAYOUTS, np.asarray], ["int64", "float64", "uint8", "float64"], strict=True):
        adata.X = layout(counts.astype(dtype))
        assert first_loss(build(cls)) == pytest.approx(expected, rel=1e-6)


def test_priors_of_any_number_type_give_the_same_loss(build):
    def loss(number):
        model = build(
            Cell2locationMPS,
            N_cells_per_location=number(30),
            detection_alpha=number(20),
            alpha_g_phi_hyp_prior={"alpha": number(9), "beta": number(3)},
            init_vals={"w_sf": np.full((41, 3), number(2))},
        )
        assert {buffer.dtype for buffer in model.module.buffers()} == {torch.float32}
        return first_loss(model)

    assert loss(int) == loss(float) == loss(np.float64) == loss(np.int32)


FLAWS = {-1.0: "negative.*raw counts", np.nan: "NaN", np.inf: "infinite", 0.693: "normalised.*layer="}


@pytest.mark.parametrize("cls", MODELS)
@pytest.mark.parametrize("value", FLAWS)
def test_values_that_are_no_counts(build, adata, cls, value):
    adata.X.data[-1] = value
    with pytest.raises(ValueError, match=FLAWS[value]):
        build(cls)


@given(st.sampled_from(LAYOUTS), st.sampled_from(list(FLAWS)), st.integers(0, 6), st.integers(0, 4))
def test_one_bad_value_is_found_anywhere(monkeypatch, layout, value, row, column):
    monkeypatch.setattr("mps_ports.scvi._all_models.counts._VALUES_AT_A_TIME", 11)
    counts = np.eye(7, 5) + 2 * np.eye(7, 5, -2) + np.eye(7, 5, 1)
    check_counts(layout(counts))
    counts[row, column] = value
    with pytest.raises(ValueError, match=FLAWS[value]):
        check_counts(layout(counts))


def test_counts_in_a_layer_are_the_ones_checked(adata, signatures):
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.log1p()
    Cell2locationMPS.setup_anndata(adata, layer="counts")
    assert np.isfinite(first_loss(Cell2locationMPS(adata, signatures)))


@pytest.mark.parametrize("cls", MODELS)
def test_duplicate_genes(build, adata, cls):
    adata.var_names = ["gene1", *adata.var_names[1:]]
    with pytest.raises(ValueError, match=r"duplicate gene names: 'gene1'.*ENSEMBL"):
        build(cls)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda df: df[::-1], r"order differs.*\.loc\[adata.var_names\]"),
        (lambda df: df[2:], "share 22 of 22 and 24 genes.*intersection"),
        (lambda df: df.T, r"cell_state_df\.T"),
        (lambda df: df.rename(index=str.upper), "share no name.*GENE0"),
        (lambda df: pd.concat([df, df[:1]]), "cell_state_df.index has duplicate"),
        (lambda df: df.assign(T=np.nan), "NaN.*for 'T'"),
        (lambda df: df.assign(B=-1.0), "negative.*for 'B'"),
        (lambda df: df.assign(symbol="x"), "not numbers: 'symbol'"),
        (lambda df: df * 0, "no expression"),
        (lambda df: df.to_numpy(), "must be a DataFrame"),
    ],
)
def test_bad_signatures(adata, signatures, change, text):
    Cell2locationMPS.setup_anndata(adata)
    with pytest.raises((ValueError, TypeError), match=text):
        Cell2locationMPS(adata, change(signatures))


@pytest.mark.parametrize("prior", [{"N_cells_per_location": 0}, {"detection_alpha": -1}, {"n_groups": 0}])
def test_priors_that_are_not_positive(build, prior):
    with pytest.raises(ValueError, match=f"{next(iter(prior))} must be positive"):
        build(Cell2locationMPS, **prior)


class Sabotage(Callback):
    """Records the parameters before each step, and makes one step's gradient NaN."""

    def __init__(self, step):
        self.step, self.seen = step, []

    def on_train_batch_start(self, trainer, plan, *_):
        self.seen.append({name: p.detach().clone() for name, p in plan.module.named_parameters()})
        if len(self.seen) == self.step:
            self.hook = next(plan.module.parameters()).register_hook(lambda grad: grad * torch.nan)


@pytest.mark.parametrize("cls", MODELS)
@pytest.mark.parametrize("epochs", [3, 50], ids=["in the last step", "on the way"])
def test_a_non_finite_loss_stops_the_run_and_keeps_good_parameters(build, adata, tmp_path, cls, epochs):
    model, sabotage = build(cls), Sabotage(step=3)
    with pytest.raises(FloatingPointError, match=r"epoch [34].*lower lr"):
        model.train(epochs, callbacks=[sabotage])
    sabotage.hook.remove()
    assert len(sabotage.seen) == min(epochs, 4)
    for name, parameter in model.module.named_parameters():
        assert torch.equal(parameter, sabotage.seen[2][name])
    assert pyro.distributions.is_validation_enabled()
    model.save(tmp_path / "model")
    model.train(1)
    assert np.isfinite(model.history["elbo_train"].iloc[-1, 0])


def test_a_learning_rate_that_is_far_too_high(build):
    model = build(Cell2locationMPS)
    with pytest.raises(FloatingPointError):
        model.train(50, lr=100)
    assert np.isfinite(model.posterior_quantile(q=0.5)["w_sf"]).all()
