"""Driving an engine with no Ray, in this process or as a group of processes."""

import multiprocessing
import os
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from multiprocessing.connection import wait
from pathlib import Path

import torch

from lora.checkpoint.files import checked_digest, open_tensors, read_plan
from lora.checkpoint.update_values import find_unchanged_tables
from lora.memory.page_plan import PagePlan
from tests.model_configs import VOCABULARY
from tests.tiny import TOLERANCE, reference_logprobs
from worker.config import EngineConfig
from worker.distributed.link import connect
from worker.distributed.process import run as run_rank
from worker.engine import Engine
from worker.messages import Adapter, Request, SamplingParams
from worker.models.files import fetch_weights, locate
from worker.rank_plan import RankPlan
from worker.weights.checkpoint import Checkpoint


def engine_config(model, **fields):
    defaults = {"dtype": "float32", "cache_memory": 4 << 20, "max_num_seqs": 16}
    defaults["host_cache_memory"] = 64 << 20  # a GPU pins all of it at once
    return EngineConfig(str(model), **defaults | fields)


def describe(folder, rank_plan):
    folder, lora_targets = Path(folder), rank_plan.spec.lora_targets
    base = Checkpoint(rank_plan.config.model, rank_plan.spec)
    copies = find_unchanged_tables(
        read_plan(folder, lora_targets), open_tensors(folder), lora_targets, base
    )
    plan = read_plan(folder, lora_targets, copies)
    pages = PagePlan(plan, rank_plan.layout).pages
    digest, in_tower = checked_digest(folder), bool(plan.tower)
    return Adapter(digest, str(folder), pages, plan.invocation, copies, adapts_tower=in_tower)


@dataclass
class Answer:
    request: Request
    updates: list = field(default_factory=list)

    @property
    def tokens(self):
        return [update.token for update in self.updates]

    @property
    def finish(self):
        return self.updates[-1].finish if self.updates else None


class Driver:
    """Subclasses say how a request is sent, and how one step's updates are received."""

    def __init__(self, config):
        self.config, self.rank_plan = config, RankPlan(config)
        self.reference = config.model  # what transformers loads to judge the answers
        self.answers, self._ids = {}, count()

    def ask(self, adapter, prompt, max_tokens=6, priority=0, cache_salt="", images=(), **sampling):
        sampling = SamplingParams(max_tokens, **{"logprobs": VOCABULARY} | sampling)
        if not isinstance(adapter, Adapter | None):
            adapter = describe(adapter, self.rank_plan)
        request = Request(
            str(next(self._ids)), prompt, adapter, sampling, priority, cache_salt, images=images
        )
        self.answers[request.id] = Answer(request)
        self.send(request)
        return self.answers[request.id]

    def step(self):
        for update in self.receive():
            self.answers[update.id].updates.append(update)

    def finish(self, *answers):
        for _ in range(20_000):
            if all(answer.finish for answer in answers):
                return answers
            self.step()
        raise AssertionError("the requests did not finish")

    def errors(self, answer, best_only=False):
        """How far each reported log-probability is from transformers + PEFT's."""
        assert answer.finish in ("length", "stop"), answer.updates[-1:]
        request = answer.request
        adapter = request.adapter and request.adapter.folder
        tokens = request.prompt + answer.tokens
        scores = [*(answer.updates[0].prompt_logprobs or []), *(u.logprobs for u in answer.updates)]
        if request.sampling.prompt_logprobs is not None:
            assert len(scores) == len(tokens) - 1
        expected = reference_logprobs(self.reference, adapter, tokens, len(request.prompt))[
            -len(scores) :
        ]
        errors = []
        for token, score, row in zip(
            tokens[-len(scores) :], scores, expected.tolist(), strict=True
        ):
            pairs = score.top if best_only else [(token, score.logprob), *score.top]
            errors += [abs(logprob - row[other]) for other, logprob in pairs]
        return torch.tensor(errors)

    def verify(self, *answers):
        for answer in self.finish(*answers):
            assert self.errors(answer).max() < TOLERANCE, answer.request.adapter


class Local(Driver):
    def __init__(self, model, group=None, **fields):
        super().__init__(engine_config(model, **fields))
        weights = Checkpoint.checked(str(model), self.rank_plan.spec)
        self.engine = Engine(self.rank_plan, weights, group)
        self.scheduler = self.engine.scheduler
        self.runner = self.engine.worker.runner
        self.runner.arena.fill_(torch.nan)  # as a recycled page may be

    def send(self, request):
        self.engine.submit(request)

    def receive(self):
        updates = self.engine.step()
        if self.engine.idle and not updates and self.scheduler.sequences:
            assert wait(self.engine.wakeups, timeout=60), "the engine is stuck"
        return updates

    def preload(self, *adapters):
        """Make adapters resident, so that the next requests start in the same step."""
        self.finish(*(self.ask(adapter, [2], 1) for adapter in adapters))


class Remote(Driver):
    def __init__(self, config, link):
        super().__init__(config)
        self.link = link
        self.capacity = self.receive()

    def send(self, request):
        self.link.send(request)

    def receive(self):
        assert self.link.poll(300), "the group is stuck"
        return self.link.recv()


def run_rank_in(environment, *arguments):
    """A forked rank would otherwise have the environment of whichever test started the server."""
    os.environ.clear()
    os.environ.update(environment)
    run_rank(*arguments)


@contextmanager
def rank_processes(config):
    """A real group, forked from one server so that no rank imports torch anew.

    Yields the link to rank 0, and the processes.
    """
    context, size = multiprocessing.get_context("forkserver"), config.tensor_parallel_size
    if not Path(config.model).is_dir():  # the server keeps the hub settings that it started with
        fetch_weights(config.model)
        config = replace(config, model=str(locate(config.model)))
    context.set_forkserver_preload([__name__, "worker.kernels.cpu", "lora.kernels.cpu"])
    pipes = [context.Pipe() for _ in range(size)]
    ranks = [
        context.Process(target=run_rank_in, args=(dict(os.environ), config, i, 1, pipes[i][1]))
        for i in range(size)
    ]
    for process in ranks:
        process.start()
    try:
        address = pipes[0][0].recv()
        for pipe, _ in pipes[1:]:
            pipe.send(address)
        with connect(address, "client") as link:
            yield link, ranks
    finally:
        for process in ranks:
            process.kill()


@contextmanager
def parallel(model, size, **fields):
    config = engine_config(model, tensor_parallel_size=size, **fields)
    with rank_processes(config) as (link, ranks):
        yield Remote(config, link)
        link.close()
        for process in ranks:
            process.join(60)
            assert process.exitcode == 0, "a rank did not end with its client"
