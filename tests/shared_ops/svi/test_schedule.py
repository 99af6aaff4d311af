import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mps_ops.svi import Schedule

WITH_ROWS, WITHOUT_ROWS = SimpleNamespace(local_size=10), SimpleNamespace(local_size=0)


def follow(schedule, loss_of_step):
    """Run to the end, recording losses only when asked. Return every step's rate, and the steps that had to wait."""
    rates, waits, recorded = [], [], 0
    while not schedule.is_finished(len(rates)):
        rates.append(schedule.rate(len(rates) + 1))
        if schedule.needs_losses(len(rates)):
            schedule.record(map(loss_of_step, range(recorded, len(rates))))
            recorded = len(rates)
            waits.append(recorded)
    return rates, waits


def falling_until(last_step):
    return lambda step: 1000 * 0.999 ** min(step, last_step)


@pytest.mark.parametrize(
    ("level_from", "epochs", "waits"),
    [(0, 880, [220]), (230, 1000, [220, 230, 240, 250]), (10_000, 3000, [*range(220, 750, 10)])],
)
def test_the_run_is_four_times_as_long_as_the_loss_takes_to_level_off(level_from, epochs, waits):
    rates, actual_waits = follow(Schedule.for_model(WITH_ROWS), falling_until(level_from))
    assert (len(rates), actual_waits) == (epochs, waits)
    expected = np.interp(np.arange(1, epochs + 1), [0, 8, epochs / 4, epochs], [0, 1, 1, 0.01])
    np.testing.assert_allclose(rates, expected)


@pytest.mark.parametrize(("depth", "epochs"), [(0, 240), (225, 240), (900, 480), (20_000, 880)])
def test_fewer_counts_in_a_row_shorten_the_run(depth, epochs):
    assert len(follow(Schedule.for_model(WITH_ROWS, depth=depth), lambda step: 5.0)[0]) == epochs
    assert len(follow(Schedule.for_model(WITHOUT_ROWS, depth=depth), lambda step: 5.0)[0]) == 880


def test_a_few_wild_losses_do_not_look_like_a_level_loss():
    rates, _ = follow(Schedule.for_model(WITH_ROWS), lambda step: 1000 * 0.999**step + 1e9 * (step % 7 == 0))
    assert len(rates) == 3000


@pytest.mark.parametrize(("model", "max_epochs", "epochs"), [(WITH_ROWS, 3000, 880), (WITHOUT_ROWS, 100, 32)])
def test_minibatches_shorten_the_run_only_if_every_step_updates_every_parameter(model, max_epochs, epochs):
    schedule = Schedule.for_model(model, steps_per_epoch=30)
    rates, _ = follow(schedule, lambda step: 5.0)
    assert (schedule.max_epochs, len(rates)) == (max_epochs, 30 * epochs)


@pytest.mark.parametrize("max_epochs", [1, 2, 75, 880])
def test_a_short_run_takes_all_its_epochs_and_never_waits(max_epochs):
    rates, waits = follow(Schedule.for_model(WITH_ROWS, 4, max_epochs), lambda step: 5.0)
    assert (len(rates), waits, max(rates), rates[-1]) == (4 * max_epochs, [], 1, 0.01)
    assert min(rates) > 0


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(1, 400), st.integers(0, 3500), st.integers(1, 300))
def test_neither_checkpoints_nor_early_reads_change_the_rates(steps_per_epoch, level_from, interval):
    loss = falling_until(level_from)
    expected, _ = follow(Schedule.for_model(WITHOUT_ROWS, steps_per_epoch), loss)
    schedule, rates, recorded = Schedule.for_model(WITHOUT_ROWS, steps_per_epoch), [], 0
    while not schedule.is_finished(len(rates)):
        rates.append(schedule.rate(len(rates) + 1))
        if len(rates) % interval == 0 or schedule.needs_losses(len(rates)):
            schedule.record(map(loss, range(recorded, len(rates))))
            schedule, recorded = Schedule(**json.loads(json.dumps(dataclasses.asdict(schedule)))), len(rates)
    assert rates == expected


def test_a_step_that_depends_on_unrecorded_losses_is_refused():
    with pytest.raises(RuntimeError, match="step 221 depends on the earlier losses"):
        Schedule.for_model(WITH_ROWS).rate(221)


@pytest.mark.parametrize(("arguments", "message"), [((0,), "one step"), ((1, 0), "max_epochs"), ((1, -1), "not -1")])
def test_bad_lengths(arguments, message):
    with pytest.raises(ValueError, match=message):
        Schedule.for_model(WITH_ROWS, *arguments)
