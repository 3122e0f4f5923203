"""One rank's side of a step: apply the plan, run the model, choose tokens."""

import logging
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch import Tensor

from lora.pool import AdapterPool
from worker.backend import Backend
from worker.blueprint import HEAD_ROWS, Blueprint
from worker.checkpoint import Weights
from worker.graphs import DecodeGraphs
from worker.group import Group
from worker.loader import Loader
from worker.model import Batch, Builder, Decoder
from worker.readback import Readback, Scores, to_host
from worker.sampler import Draw, Sampler
from worker.step import NOT_FINITE, Chunk, Step
from worker.tables import Rows, SeatTables

logger = logging.getLogger("polyrank")


class Runner:
    """Every rank of a group must launch the same steps in the same order."""

    def __init__(
        self, blueprint: Blueprint, weights: Weights, group: Group, reports: Connection
    ) -> None:
        config, spec = blueprint.config, blueprint.spec
        self.group, self.leads = group, group.shard.rank == 0
        self.backend = backend = Backend.choose(config, blueprint.dtype)
        self.model = Decoder(Builder(spec, weights, backend, group, blueprint.context))

        self.capacity = blueprint.capacity(blueprint.arena_bytes or self._spare_bytes(blueprint))
        pages, context = self.capacity.pages, self.capacity.max_model_len
        logger.info("The arena has %d pages, %.0f MiB", pages, pages * blueprint.page_bytes / 2**20)
        if context < blueprint.context:
            logger.warning(
                "The arena limits sequences to %d tokens; --cache-memory raises it", context
            )
        self.arena = torch.empty(
            pages, blueprint.page_size, dtype=backend.stored, device=backend.device
        )
        cache = self.arena.view(pages, *blueprint.page_shape)
        self.tables = SeatTables(backend, cache, config.max_num_seqs, context)
        self.pool = AdapterPool(
            self.arena,
            blueprint.layout,
            config.adapter_slots,
            backend.lora_kernels,
            group.all_reduce,
        )
        self.loader = Loader(self.pool, backend, config.host_tier_bytes, reports)
        self.sampler = Sampler(backend, self.tables.tokens)

        self._warm_up()
        self.pipelined = config.on_gpu if config.pipelined is None else config.pipelined
        self.graphs = None
        if self.pipelined:
            self.graphs = DecodeGraphs(
                self._forward, self.tables, self.pool, backend, spec.hidden.width
            )

    def launch(self, step: Step) -> Readback:
        """Queue a step's work. On a GPU this waits for none of it."""
        for load in step.loads:
            self.loader.start(load)
        self.tables.apply(step)
        readback = Readback()
        if not step.chunks:
            return readback
        rows = Rows(step.chunks, self.tables.slots)
        if self.graphs and len(step.chunks) == len(rows) <= self.graphs.most_rows:
            hidden = self.graphs(rows)
        else:
            lora = self.pool.batch(rows.slots, self.backend.upload)
            hidden = self._forward(Batch(self.tables.attention(rows), lora))
        for chunk, first in zip(step.chunks, rows.firsts.tolist(), strict=True):
            if chunk.scored:
                self._score_prompt(hidden[first : first + chunk.scored], chunk, readback)
        if ending := [chunk for chunk in step.chunks if chunk.samples]:
            last_rows = (rows.firsts + rows.counts - 1)[[chunk.samples for chunk in step.chunks]]
            self._sample(hidden[self.backend.upload(last_rows)], ending, readback)
        readback.fence = self.backend.fence()
        return readback

    def _forward(self, batch: Batch) -> Tensor:
        return self.model(
            self.tables.tokens[batch.attention.seats, batch.attention.positions], batch
        )

    def _score_prompt(self, hidden: Tensor, chunk: Chunk, readback: Readback) -> None:
        alternatives = self.tables.seatings[chunk.seat].sampling.prompt_logprobs or 0
        following = self.tables.tokens[chunk.seat, chunk.start + 1 :][: chunk.scored]
        for some, tokens in zip(hidden.split(HEAD_ROWS), following.split(HEAD_ROWS), strict=True):
            logits = self.model.vocabulary.logits(some)
            if self.leads:
                scores = Scores(logits, tokens, [alternatives] * len(tokens))
                readback.prompt_logprobs.append((chunk.seat, scores))

    def _sample(self, hidden: Tensor, chunks: list[Chunk], readback: Readback) -> None:
        logits = self.model.vocabulary.logits(hidden)
        draws = [Draw(self.tables.seatings[c.seat], c.start + c.rows) for c in chunks]
        # Only rank 0 chooses, so that the ranks cannot drift apart.
        if self.leads:
            tokens = self._choose(logits, draws, readback)
        else:
            tokens = logits.new_empty(len(draws), dtype=torch.int32)
        seats, positions = self.backend.upload(
            np.array([(c.seat, c.start + c.rows) for c in chunks])
        ).T
        self.tables.tokens[seats, positions] = self.group.broadcast(tokens)

    def _choose(self, logits: Tensor, draws: list[Draw], readback: Readback) -> Tensor:
        seats = [draw.seating.seat for draw in draws]
        asked = {
            i: d.sampling.logprobs for i, d in enumerate(draws) if d.sampling.logprobs is not None
        }
        index = self.backend.upload(list(asked))
        untouched, finite = logits[index], logits.sum(1).isfinite()
        tokens = self.sampler(logits, draws)
        readback.tokens = seats, to_host(torch.where(finite, tokens, NOT_FINITE))
        if asked:
            scores = Scores(untouched, tokens[index], list(asked.values()))
            readback.logprobs = [seats[i] for i in asked], scores
        return tokens

    def _warm_up(self) -> None:
        """Run every kernel on padding, so that no request waits for a compiler."""
        logger.info("Preparing kernels; the first start compiles them")
        for count in (1, 1024) if self.backend.on_gpu else (1,):  # a GPU has two tile heights
            lora = self.pool.open_batch(self.backend.upload([(0, 0, 0)] * count), adapted=True)
            self._forward(Batch(self.tables.padding(count, prefill_tiles=1), lora))

    def _spare_bytes(self, blueprint: Blueprint) -> int:
        """What the fullest GPU of the group has left for an arena."""
        self.group.all_reduce(self.backend.upload([0]))  # NCCL takes its buffers on first use
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        allowed = int(total * blueprint.config.gpu_memory_utilization)
        spare = allowed - (total - free) - blueprint.workspace_bytes
        return int(self.group.all_gather(self.backend.upload([spare], torch.int64)).min())
