"""After an edit of the data or the model, cell2location does what stock does, or refuses with a ValueError."""

import collections
import pickle

import numpy as np
import pyro
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from pyro.infer.autoguide import AutoNormal
from torch.nn.modules import module as torch_modules

from mps_ports._core.fallback import FALLBACKS, FAST_PATHS
from mps_ports.scvi import Cell2locationMPS, Cell2locationWTAMPS, RegressionModelMPS
from stock_cell2location import STOCK, SameNoiseAnywhere, losses

ON_CPU = {"accelerator": "cpu", "enable_progress_bar": False}


def set_up_again(model, adata):
    arguments = model.adata_manager.registry["setup_args"] | {"batch_key": "method"}
    type(model).setup_anndata(adata, **arguments)


DATA_EDITS = {
    "has 20 genes now": lambda _, adata: adata._inplace_subset_var(np.arange(20)),
    "genes have been reordered": lambda _, adata: adata._inplace_subset_var(np.roll(np.arange(24), 1)),
    "has 30 rows now": lambda _, adata: adata._inplace_subset_obs(np.arange(30)),
    "rows have been reordered": lambda _, adata: adata._inplace_subset_obs(np.roll(np.arange(41), 6)),
    "other batches now": lambda _, adata: adata.obs.__setitem__("_scvi_batch", np.arange(41)),
    "later call of setup_anndata": set_up_again,
}


@pytest.mark.parametrize("message", DATA_EDITS)
@pytest.mark.parametrize("cls", [*STOCK, Cell2locationWTAMPS])
def test_changed_data_is_refused_by_each_method(build, adata, cls, message, tmp_path):
    model = build(cls)
    DATA_EDITS[message](model, adata)
    calls = [model.train, model.sample_posterior, model.posterior_quantile, model.plot_QC]
    calls += [lambda: model.export_posterior(adata), lambda: model.sample2df_obs({})]
    if cls is not RegressionModelMPS and ("genes" in message or "rows" in message):
        calls.append(lambda: model.module.model.compute_expected_per_cell_type({}, model.adata_manager))
    for call in calls + [lambda: model.save(tmp_path / "model")] * ("genes" in message):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("cls", STOCK)
def test_new_names_the_same_setup_and_the_original_data_are_accepted(build, adata, cls, fused_steps):
    model, original = build(cls), adata.copy()
    build(cls)
    adata.var_names, adata.obs_names = adata.var_names.str.upper(), adata.obs_names + "-1"
    model.train(1, **ON_CPU)
    adata._inplace_subset_var(np.arange(20))
    model.adata = original
    model.train(1, **ON_CPU)
    model.sample_posterior(num_samples=2, accelerator="cpu")
    assert len(fused_steps) == 2
    assert {work for _, work in FAST_PATHS} == {"Training", "Sampling the posterior"}


def test_a_model_without_a_record_still_knows_its_genes(build, adata):
    """So it is with a pickle from an earlier release."""
    model = pickle.loads(pickle.dumps(build(RegressionModelMPS)))
    del model._data_record
    model.adata._inplace_subset_var(np.roll(np.arange(24), 1))
    with pytest.raises(ValueError, match="genes have been reordered"):
        model.train(1)


CALLS = collections.Counter()


def counting(*_):
    CALLS["hook"] += 1


def counted(function):
    return lambda *arguments, **options: counting() or function(*arguments, **options)


def any_of(things, random):
    return (things := list(things))[random.integers(len(things))]


def either(module, random):
    return any_of([module.model, module.guide], random)


def a_parameter(module, random):
    return any_of((each for each in module.guide.parameters() if each.shape[1] > 2), random)


def cut(tensor):
    tensor.data = tensor.data[:, :-1]


def on_class(kind, patch):
    patch.setattr(kind, "forward", counted(kind.forward))


def stock_class(model):
    return next(kind for kind in type(model).__mro__ if kind.__module__.startswith("cell2location"))


# Each takes the module, a random generator and a monkeypatch.
MODEL_EDITS = {
    "forward": lambda m, r, p: setattr(part := either(m, r), "forward", counted(part.forward)),
    "forward on the model's class": lambda m, r, p: on_class(stock_class(m.model), p),
    "forward on the guide's class": lambda m, r, p: on_class(AutoNormal, p),
    "a forward hook": lambda m, r, p: either(m, r).register_forward_hook(counting),
    "a pre-hook": lambda m, r, p: either(m, r).register_forward_pre_hook(counting),
    "a global hook": lambda m, r, p: p.setitem(
        torch_modules._global_forward_hooks, -1, lambda part, *_: counting() if part is m.guide else None
    ),
    "a gradient hook": lambda m, r, p: a_parameter(m, r).register_hook(lambda grad: counting() or -grad),
    "a hook after accumulation": lambda m, r, p: a_parameter(m, r).register_post_accumulate_grad_hook(counting),
    "frozen": lambda m, r, p: a_parameter(m, r).requires_grad_(False),
    "a parameter of another shape": lambda m, r, p: cut(a_parameter(m, r)),
    "a prior of another shape": lambda m, r, p: setattr(m.model, "gene_add_mean_hyp_prior_alpha", torch.ones(7, 1)),
    "signatures of another shape": lambda m, r, p: cut(m.model.cell_state),
}


def after_edit(model, edit, during_run):
    """Return the losses of two steps after the edit and the number of calls of hooks, or None after an error."""
    with pytest.MonkeyPatch.context() as patch:
        # This creates the parameters, and leaves them at their starting values.
        model.train(1, lr=0.0, **ON_CPU)

        def make(trainer=None, *_):
            if trainer is None or trainer.global_step == 0:
                edit(model.module, np.random.default_rng(0), patch)

        def start(trainer, *_):
            if trainer.global_step == 0:
                CALLS.clear()
                noise.generator.manual_seed(0)

        callbacks = [LambdaCallback(on_train_epoch_start=make)] if during_run else make() or []
        try:
            with (noise := SameNoiseAnywhere(torch.float32)):
                model.train(2, None, callbacks=[*callbacks, LambdaCallback(on_train_batch_start=start)], **ON_CPU)
        except (RuntimeError, ValueError):
            return None
    return losses(model)[1:], CALLS["hook"]


@pytest.mark.parametrize(("index", "kind"), list(enumerate(MODEL_EDITS)))
def test_an_edit_of_the_model_gives_stocks_results(build, index, kind, fused_steps):
    """The edits take turns at coming between two runs and coming from a callback."""
    cls = RegressionModelMPS if index % 3 == 1 else Cell2locationMPS
    expected = after_edit(build(STOCK[cls]), MODEL_EDITS[kind], index % 2)
    pyro.clear_param_store()
    actual = after_edit(build(cls), MODEL_EDITS[kind], index % 2)
    assert len(fused_steps) == 1
    assert FALLBACKS["scvi", "Training"]
    assert (actual is None) == (expected is None) == ("another shape" in kind)
    if expected:
        # The largest error is 6e-8.
        np.testing.assert_allclose(actual[0], expected[0], rtol=1e-6)
        assert actual[1] == expected[1]
