"""Work that threads prepare ahead comes in order, and in bounded memory."""

import random
import threading
import time

import pytest
import torch

from mps_ops.runtime import iterate_ahead, map_ahead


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


@pytest.mark.parametrize("seed", range(20))
def test_the_items_in_hand_pass_the_budget_by_at_most_one(seed):
    shares, drawn = random.Random(seed).choices([0.01, 0.24, 0.4, 0.96, 3], k=30), []
    items = (drawn.append(share) or share for share in shares)
    for taken, share in enumerate(map_ahead(float, items, 8, share=float)):
        assert share == shares[taken]
        in_hand = drawn[taken:]
        assert sum(in_hand[:-1]) <= 1
        assert max(in_hand[:-1], default=0) < 0.5
    assert drawn == shares


def test_one_thread_draws_a_sequence_ahead_and_its_error_comes_last():
    threads, ahead = set(), threading.Event()

    def items():
        for item in [None, [], 2, 3]:
            threads.add(threading.current_thread())
            yield item
        ahead.set()
        raise KeyError

    before, results = threading.active_count(), iterate_ahead(items(), 5)
    assert next(results) is None
    assert ahead.wait(30)
    assert [next(results) for _ in range(3)] == [[], 2, 3]
    with pytest.raises(KeyError):
        next(results)
    assert len(threads - {threading.current_thread()}) == 1
    assert threading.active_count() == before
    assert list(iterate_ahead(range(7), 2)) == list(range(7))
