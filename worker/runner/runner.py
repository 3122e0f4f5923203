"""One rank's side of a step: apply the plan, run the model, choose tokens."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch import Tensor

from lora.batch import LoraBatch
from lora.checkpoint.lowering import Weights
from lora.directory import ROW_ALIGN
from lora.group import Group
from lora.memory.pool import AdapterPool
from worker.backend import Backend
from worker.layers.batch import Batch
from worker.layers.builder import Builder
from worker.layers.decoder import Decoder
from worker.rank_plan import HEAD_ROWS, Blueprint
from worker.runner.adapter_loader import Loader
from worker.runner.graphs import DecodeGraphs
from worker.runner.input_batch import Column, Rows, SeatTables
from worker.runner.readback import Readback, Scores, to_host
from worker.runner.sampler import Draw, Sampler
from worker.scheduler.step import NOT_FINITE, Chunk, Step

logger = logging.getLogger("polyrank")


class Runner:
    """Every rank of a group must launch the same steps in the same order."""

    def __init__(
        self, blueprint: Blueprint, weights: Weights, group: Group, reports: Connection
    ) -> None:
        config, spec = blueprint.config, blueprint.spec
        self.group, self.leads = group, group.shard.rank == 0
        build = Builder(blueprint, weights, Backend.choose(config, blueprint.dtype), group)
        self.model = Decoder(build)
        if build.may_widen and group.all_reduce(torch.tensor([int(build.needs_wide_arena)])):
            logger.warning("Some weights are too large for float16, so the arena holds float32")
            blueprint = Blueprint(replace(config, dtype="float32"), group.shard.rank, spec)
        self.backend = backend = Backend.choose(config, blueprint.dtype)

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
        self.tables = SeatTables(
            backend, cache, config.max_num_seqs, context, blueprint.state_pages
        )
        self.pool = AdapterPool(
            self.arena,
            blueprint.layout,
            blueprint.adapter_slots,
            backend.lora_kernels,
            group,
        )
        self.loader = Loader(self.pool, weights, backend, config, reports)
        self.sampler = Sampler(backend, self.tables.tokens)

        self._warm_up(spec.hidden.width)
        self.pipelined = config.on_gpu if config.pipelined is None else config.pipelined
        self.graphs = None
        if self.pipelined:
            self.graphs = DecodeGraphs(
                self.model, self.tables, self.pool, backend, spec.hidden.width
            )

    def launch(self, step: Step) -> Readback:
        """Queue a step's work. On a GPU this waits for none of it."""
        self.tables.apply(step)  # before the loads, which may be given pages that it copies
        for load in step.loads:
            self.loader.start(load)
        if not step.chunks:
            return Readback()
        with nullcontext() if self.backend.on_gpu else self.loader.pacer.step():
            return self._compute(step)

    def _compute(self, step: Step) -> Readback:
        readback, rows = Readback(), self.tables.rows(step.chunks)
        hidden = self._forward(rows)
        for chunk, first in zip(step.chunks, rows.firsts.tolist(), strict=True):
            if chunk.scored:
                scored = slice(first, first + chunk.scored)
                self._score_prompt(hidden[scored], rows.slots[scored], chunk, readback)
        if ending := [chunk for chunk in step.chunks if chunk.samples]:
            last = (rows.firsts + rows.counts - 1)[[chunk.samples for chunk in step.chunks]]
            logits = self._logits(hidden[self.backend.upload(last)], rows.slots[last])
            draws = [
                Draw(self.tables.seatings[c.seat], c.start + c.rows, step.masks.get(c.seat, b""))
                for c in ending
            ]
            self._sample(logits, draws, readback)
        readback.fence = self.backend.fence()
        return readback

    def _forward(self, rows: Rows) -> Tensor:
        seats, positions = self.backend.upload(np.stack([rows.seats, rows.positions]))
        x = self.model.vocabulary.embed(
            self.tables.tokens[seats, positions], self.pool.vocabularies(rows.slots)
        )
        if self.graphs and len(rows.counts) == len(rows) <= self.graphs.most_rows:
            return self.graphs(x, rows)
        lora = LoraBatch.of(self.pool, rows.slots, self.backend.upload)
        return self.model(x, Batch(self.tables.sequences(rows), lora))

    def _logits(self, hidden: Tensor, slots: Column) -> Tensor:
        return self.model.vocabulary.logits(hidden, self.pool.vocabularies(slots))

    def _score_prompt(
        self, hidden: Tensor, slots: Column, chunk: Chunk, readback: Readback
    ) -> None:
        alternatives = self.tables.seatings[chunk.seat].sampling.prompt_logprobs or 0
        following = self.tables.tokens[chunk.seat, chunk.start + 1 :][: chunk.scored]
        for start in range(0, chunk.scored, HEAD_ROWS):
            some = slice(start, start + HEAD_ROWS)
            logits = self._logits(hidden[some], slots[some])
            if self.leads:
                scores = Scores(logits, following[some], [alternatives] * len(logits))
                readback.prompt_logprobs.append((chunk.seat, scores))

    def _sample(self, logits: Tensor, draws: list[Draw], readback: Readback) -> None:
        # Only rank 0 chooses, so that the ranks cannot drift apart.
        if self.leads:
            tokens = self._choose(logits, draws, readback)
        else:
            tokens = logits.new_empty(len(draws), dtype=torch.int32)
        seats, positions = self.backend.upload(
            np.array([(d.seating.seat, d.position) for d in draws])
        ).T
        self.tables.tokens[seats, positions] = self.group.broadcast(tokens)

    def _choose(self, logits: Tensor, draws: list[Draw], readback: Readback) -> Tensor:
        seats = [draw.seating.seat for draw in draws]
        asked = {
            i: d.sampling.logprobs for i, d in enumerate(draws) if d.sampling.logprobs is not None
        }
        index = self.backend.upload(list(asked))
        untouched, finite = logits[index], logits.amax(1).isfinite()
        tokens = self.sampler(logits, draws)
        readback.tokens = seats, to_host(torch.where(finite, tokens, NOT_FINITE))
        if asked:
            scores = Scores(untouched, tokens[index], list(asked.values()))
            readback.logprobs = [seats[i] for i in asked], scores
        return tokens

    def _warm_up(self, width: int) -> None:
        """Run the kernels on padding, so that no request waits for a compiler."""
        logger.info("Preparing kernels; the first start compiles them")
        for count in (1, 1024) if self.backend.on_gpu else (1,):  # a GPU has two tile heights
            lora = LoraBatch.blank(
                self.pool, count, self.pool.all_needs(low_rank=True, affine=True)
            )
            x = self.arena.new_zeros(count, width, dtype=self.backend.computed)
            self.model(x, Batch(self.tables.padding(count, prefill_tiles=1), lora))
        self.pool.kernels.project(
            x[:1, :ROW_ALIGN].contiguous(), self.arena, self.backend.upload([0]), ROW_ALIGN, 1
        )

    def _spare_bytes(self, blueprint: Blueprint) -> int:
        """What the fullest GPU of the group has left for an arena."""
        self.group.all_reduce(self.backend.upload([0]))  # NCCL takes its buffers on first use
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        allowed = int(total * blueprint.config.gpu_memory_utilization)
        spare = allowed - (total - free) - blueprint.workspace_bytes
        return int(self.group.all_gather(self.backend.upload([spare], torch.int64)).min())
