"""Constraints as the step loop sees them, with guides whose answers are known."""

import threading
from copy import copy
from dataclasses import replace
from itertools import takewhile

import pytest

from tests.harness import Local
from tests.tiny import random_prompt


class Counting:
    """Allows only the token after the last, from 10 on."""

    def __init__(self, gate=None, last=99):
        self._gate, self._last, self._next = gate, last, 10

    def matcher(self, stop_tokens):
        return self

    def advance(self, tokens):
        assert self._gate is None or self._gate.wait(60)
        self._next = tokens[-1] + 1 if tokens else self._next
        if self._next > self._last:
            raise ValueError("no more")
        return (1 << self._next).to_bytes(16, "little")

    def look_ahead(self, draft):
        ahead, masks = copy(self), []
        for token in takewhile(lambda token: token == ahead._next < self._last, draft):
            masks.append(ahead.advance([token]))
        return masks


class Guided(Local):
    extra = None

    def send(self, request):
        super().send(replace(request, **self.extra or {}))
        self.extra = None

    def guided(self, constraint, output=(), **fields):
        self.extra = {"constraint": constraint, "output": output}
        return self.ask(None, random_prompt(30), **fields)


@pytest.mark.parametrize(
    "settings",
    [{}, {"pipelined": True}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)],
    ids=str,
)
def test_each_mask_meets_its_own_token(zoo, settings):
    driver = Guided(zoo.model("llama"), max_num_batched_tokens=20, **settings)
    free = driver.ask(zoo.adapter("llama", "all-r3"), random_prompt(9), 12)
    sampled = driver.guided(Counting(), temperature=1.0, top_k=3)
    resumed = driver.guided(Counting(), output=(10, 11))
    driver.verify(free, sampled)
    driver.finish(resumed)
    assert (sampled.tokens, resumed.tokens) == ([10, 11, 12, 13, 14, 15], [12, 13, 14, 15])


@pytest.mark.parametrize("pipelined", [False, True])
def test_each_row_of_a_draft_has_its_own_mask(zoo, pipelined):
    driver = Guided(zoo.model("llama"), pipelined=pipelined)
    for last in 99, 99, 25:  # the first answer gives the others their drafts
        (answer,) = driver.finish(driver.guided(Counting(last=last), max_tokens=40, temperature=1))
        assert answer.tokens == list(range(10, min(50, last + 1))) + [-1] * (last == 25)
    assert driver.scheduler.stats().drafts.accepted > 35


def test_a_preempted_sequence_keeps_its_place_in_the_constraint(zoo):
    driver = Guided(zoo.model("llama"), cache_memory=8 * 4096)
    answers = [driver.guided(Counting(), max_tokens=60, cache_salt=salt) for salt in "ab"]
    driver.verify(*answers)
    assert driver.scheduler.stats().preemptions > 0
    assert [answer.tokens for answer in answers] == [list(range(10, 70))] * 2


def test_a_slow_or_failing_guide_holds_up_no_one_else(zoo):
    driver, gate = Guided(zoo.model("llama")), threading.Event()
    slow, failing = driver.guided(Counting(gate)), driver.guided(Counting(last=11))
    driver.verify(driver.ask(None, random_prompt(9), 20))
    driver.finish(failing)
    assert (slow.updates, failing.tokens[:2], failing.updates[-1].unfollowable) == (
        [],
        [10, 11],
        True,
    )
    gate.set()
    driver.verify(slow)


def test_a_tokenizer_that_cannot_be_read_is_not_the_constraints_fault(zoo):
    class Unreadable(Counting):
        def advance(self, tokens):
            raise OSError("the bucket is down")

    driver = Guided(zoo.model("llama"))
    (update,) = driver.finish(driver.guided(Unreadable()))[0].updates
    assert (update.unloadable, update.unfollowable) == (True, False)
