"""A load rests only while a step runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from worker.runner import pacing


def test_a_rest_lasts_until_the_step_ends(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE_S", 0)
    monkeypatch.setattr(pacing, "REST", 1e8)
    pacer = pacing.Pacer()

    def work():
        pause = pacer.pauses()
        sum(range(100_000))
        pause()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result(60)
        with pacer.step(), pytest.raises(TimeoutError):
            (resting := thread.submit(work)).result(0.2)
        resting.result(60)
