"""Work that threads prepare ahead comes in order, and in bounded memory."""

import random
import threading
import time

import pytest
import torch

from mps_ops.runtime import map_ahead


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


@pytest.mark.parametrize(("count", "ahead"), [(0, 0), (1, 0), (20, 0), (20, 7)])
def test_results_come_in_order_and_few_are_made_early(count, ahead):
    drawn, delays = [], random.Random(count)

    def items():
        for item in range(count):
            drawn.append(item)
            yield item, delays.random() / 500

    seen = []
    for result in map_ahead(lambda item: time.sleep(item[1]) or item[0], items(), ahead):
        seen.append(result)
        assert len(drawn) == min(count, len(seen) + max(ahead, 3))
    assert seen == list(range(count))


def test_items_are_worked_on_at_the_same_time():
    barrier = threading.Barrier(3, timeout=30)
    assert sorted(map_ahead(lambda _: barrier.wait(), range(3))) == [0, 1, 2]


def test_an_error_comes_in_its_turn_and_no_thread_stays():
    before, results = threading.active_count(), map_ahead(lambda item: 1 / item, [2, 1, 0, 4, 5])
    assert [next(results), next(results)] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert threading.active_count() == before
