"""Two processes on the CPU, connected by gloo on the loopback interface, train the model that one would."""

import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from helpers import python, relative_error
from mps_ops import svi
from mps_ports.scvi import Cell2locationMPS, RegressionModelMPS, check_counts, describe
from mps_ports.scvi._all_models.accelerator import with_torchruns_processes
from mps_ports.scvi._cell2location.training.distributed import Outcome
from mps_ports.scvi._saved_model import read_saved_model

SCRIPT = Path(__file__).with_name("distributed_runs.py")
PARITY = ["full_batch", "minibatches", "regression", "fast"]
SIGNALS = {"ctrl_c": "KeyboardInterrupt: ", "sigterm": "SystemExit: 143"}
OTHERS = ["priors_counted_twice", "resumed", "real_noise", "ctrl_c_in_the_parent", "killed", "diverged", "callbacks"]
# The largest measured difference in any parameter is 4.8e-7. Counting the priors twice gives 0.07.
FLOAT32 = 5e-6


def run(folder, *arguments):
    """Run Python in the folder, and return a function that loads what a run has left there."""
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = python(*arguments, cwd=folder, env=os.environ | loopback | {"CUDA_VISIBLE_DEVICES": ""}, timeout=600)
    assert result.returncode == 0, result.stderr[-5000:]
    return lambda name: torch.load(folder / f"{name}.pt", weights_only=False)


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    return run(tmp_path_factory.mktemp("forked"), SCRIPT, *PARITY, *SIGNALS, *OTHERS)


def difference(first, second):
    return (first["parameters"] - second["parameters"]).abs().max().item()


def assert_same_model(alone, shared, error=None):
    assert (alone["error"], shared.get("error")) == (None, error)
    assert difference(alone, shared) < FLOAT32
    np.testing.assert_allclose(shared["losses"], alone["losses"], rtol=2e-6, equal_nan=False)


@pytest.mark.parametrize("name", PARITY)
def test_the_same_noise_gives_one_processs_parameters_and_losses(forked, name):
    assert_same_model(*forked(name))


def test_a_fast_run_ends_in_all_processes_when_its_loss_has_levelled_off(forked):
    assert [len(result["losses"]) for result in forked("fast")] == [6, 6]


def test_priors_that_are_counted_twice_fail_that(forked):
    alone, wrong = forked("priors_counted_twice")
    assert wrong["error"] is None
    assert difference(alone, wrong) > 1000 * FLOAT32


def test_a_checkpoint_resumes_with_another_number_of_processes(forked):
    unbroken, resumed, checkpoint, abundances = forked("resumed")
    assert_same_model(unbroken, resumed)
    assert_same_model(unbroken, checkpoint)
    assert abundances.shape == (13, 3)
    assert (abundances > 0).all()


def test_a_process_holds_its_own_rows_and_shares_only_the_global_sites(forked):
    (first, second), (later, _) = forked("real_noise")
    # A spot has 3 abundances, 2 loadings and 3 other values.
    assert [(seen["rows"], len(seen["local"])) for seen in (first, second)] == [(6, 6 * 8), (7, 7 * 8)]
    # Lightning moves nothing but its own stand-in for a parameter.
    assert first["on_device"] == 1
    # This is the manual's formula.
    genes, batches, types, groups = 9, 3, 3, 2
    assert first["sent"] == genes * (1 + 2 * batches) + groups * (types + 1) + 3 * batches + 5
    assert torch.equal(first["shared"], second["shared"])
    for noise in (second["local"], first["shared"], later["local"], later["shared"]):
        assert not np.isin(first["local"], noise).any()
    assert not np.isin(first["shared"], later["shared"]).any()


@pytest.mark.parametrize("name", SIGNALS)
def test_a_signal_to_one_process_stops_all_with_the_whole_model(forked, name):
    alone, stopped, checkpoint = forked(name)
    assert_same_model(alone, stopped, SIGNALS[name])
    assert_same_model(alone, checkpoint)


def test_ctrl_c_in_the_parent_is_passed_on(forked):
    _, stopped, checkpoint = forked("ctrl_c_in_the_parent")
    assert stopped["error"] == "KeyboardInterrupt: "
    assert 3 <= len(stopped["losses"]) == len(checkpoint["losses"]) < 10_000
    assert difference(stopped, checkpoint) == 0


def test_a_killed_process_ends_the_run_with_an_error_and_a_good_checkpoint(forked):
    three_epochs, killed, checkpoint, five_epochs, resumed = forked("killed")
    assert killed["error"].startswith(("ProcessExitedException", "ProcessRaisedException"))
    assert_same_model(three_epochs, checkpoint)
    assert_same_model(five_epochs, resumed)


def test_a_nan_in_one_process_takes_all_back_to_the_last_good_parameters(forked):
    good, *diverged = forked("diverged")
    for result in diverged:
        assert result["error"].startswith("FloatingPointError: Training stopped in epoch 4")
        assert difference(good, result) < FLOAT32


def test_callbacks_see_the_whole_model_and_can_stop_it_but_not_set_it(forked):
    alone, watched, seen, meddled = forked("callbacks")
    assert_same_model(alone, watched)
    for (rows, parameters), own in zip(seen, (range(6), range(6, 13)), strict=True):
        assert sorted(rows) == sorted([*own, *own])
        assert torch.equal(parameters, watched["parameters"])
    assert "because a callback has set a parameter" in meddled["error"]


@pytest.mark.parametrize("dtype", [object, np.float32, np.float64])
def test_the_outcome_reaches_the_parent_whole_without_pickled_code(tmp_path, dtype):
    losses = pd.DataFrame({"elbo_train": [np.float32(0.1), np.nan]}, pd.Index([0, 1], name="epoch"), dtype=dtype)
    torch.save({"outcome": ({"elbo_train": losses}, 1, int(signal.SIGINT))}, tmp_path / "result.pt")
    outcome = Outcome(*read_saved_model(tmp_path / "result.pt")["outcome"])
    pd.testing.assert_frame_equal(outcome.history["elbo_train"], losses, check_exact=True)
    assert (outcome.failed_epoch, outcome.signal_number) == (1, signal.SIGINT)


@pytest.mark.slow
def test_spawned_processes(tmp_path):
    alone, spawned, checkpoint = run(tmp_path, SCRIPT, "spawned")("spawned")
    assert_same_model(alone, spawned)
    assert_same_model(alone, checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ddp", "torchrun"])
def test_processes_that_each_run_the_script(tmp_path, launcher):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    load = run(tmp_path, *(torchrun if launcher == "torchrun" else []), SCRIPT, launcher)
    for rank in (0, 1):
        alone, shared, checkpoint, mismatched = load(f"{launcher}{rank}")
        assert_same_model(alone, shared)
        assert_same_model(alone, checkpoint)
        assert "their priors or signatures differ" in mismatched["error"]


@pytest.mark.parametrize(
    ("model_options", "options", "reason"),
    [
        ({"amortised": True}, {}, "its guide is AutoAmortised"),
        ({}, {"fused": False}, "it was given fused=False"),
        ({}, {"num_particles": 2}, "its loss has several particles"),
        ({}, {"device": 42}, "there are more processes than rows"),
    ],
)
def test_a_run_that_needs_pyro_is_refused(build, tmp_path, monkeypatch, model_options, options, reason):
    monkeypatch.chdir(tmp_path)
    model = build(Cell2locationMPS, **model_options)
    with pytest.raises(ValueError, match=f"because {reason}.*train in one process"):
        model.train(1, **{"accelerator": "cpu", "strategy": "ddp_fork", "device": 2, **options})
    assert not model.is_trained


def test_torchruns_processes_join_unless_the_call_says_otherwise(monkeypatch):
    for name, value in {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert with_torchruns_processes({}) == {}
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    for options in ({}, {"strategy": "ddp"}):
        assert with_torchruns_processes(options) == {"strategy": "ddp", "device": 4, "num_nodes": 2}
    for options in ({"device": [3]}, {"strategy": "auto"}):
        assert with_torchruns_processes(options) == options


@pytest.mark.parametrize("cls", [Cell2locationMPS, RegressionModelMPS])
@pytest.mark.parametrize("storage", [svi.DenseCounts, svi.SparseCounts])
def test_a_step_with_no_row_here_adds_only_its_share_of_the_priors(build, adata, mps, cls, storage):
    """The runs above are in plain torch. This is the same on the kernels, with the sum over processes made by hand."""
    model = build(cls)

    def gradient(own_rows, step, prior_weight):
        description, counts = describe(model, mps, rows=own_rows), adata.X[own_rows]
        counts = storage(counts, check_counts(counts), description.keys, mps)
        fit = svi.Fit(description, counts, svi.Adam(), description.has_kernels(storage), prior_weight=prior_weight)
        fit.state.parameters.fill_(0.3)
        fit.compute_gradient(*svi.plan_minibatches([step], 41, description.keys, description.rows_per_group, mps, [3]))
        local = slice(description.local_size)
        return fit.gradient.shared.cpu(), torch.cat([fit.gradient.of_logs[local], fit.gradient.weights[local]]).cpu()

    step = np.array([4, 1, 9])
    whole, first = gradient(slice(0, 41), step, 1)[0], gradient(slice(0, 20), step, 0.5)[0]
    second, of_its_rows = gradient(slice(20, 41), step[:0], 0.5)
    assert relative_error((first + second)[:-1], whole[:-1]) < 1e-6
    assert relative_error((first + second)[-1], whole[-1]) < 1e-6
    assert (of_its_rows == 0).all()
