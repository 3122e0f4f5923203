"""The model runner: applies a `SchedulerOutput` on one rank, runs the model and samples."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch import Tensor

from lora.batch import LoraBatch
from lora.checkpoint.update_values import Weights
from lora.directory import ROW_ALIGN
from lora.group import TPGroup
from lora.memory.pool import AdapterPool
from worker.backend import Backend
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.decoder import Decoder
from worker.rank_plan import HEAD_ROWS, RankPlan
from worker.runner.adapter_loader import AdapterLoader
from worker.runner.graphs import DecodeGraphs
from worker.runner.input_batch import Column, InputBatch, TokenRows
from worker.runner.readback import LogprobsTensors, Readback, to_host
from worker.runner.sampler import Sampler, SampleRow
from worker.scheduler.step import NOT_FINITE, Chunk, SchedulerOutput

logger = logging.getLogger("polyrank")


class ModelRunner:
    """Owns one rank's model shard, arena, adapter pool and sampler.

    The constructor loads the weights, allocates the arena, warms up the kernels and captures the
    graphs. Both it and `launch` run collectives, so every rank of a group must construct a runner
    and launch the same steps in the same order. `reports` carries this rank's `AdapterLoadResult`s
    to rank 0.
    """

    def __init__(
        self, rank_plan: RankPlan, weights: Weights, group: TPGroup, reports: Connection
    ) -> None:
        config, spec = rank_plan.config, rank_plan.spec
        self.group, self.is_leader = group, group.shard.rank == 0
        build = LayerBuilder(rank_plan, weights, Backend.choose(config, rank_plan.dtype), group)
        self.model = Decoder(build)
        # If any rank's weights need a float32 arena, all ranks switch, so their page counts match.
        if build.may_widen and group.all_reduce(torch.tensor([int(build.needs_wide_arena)])):
            logger.warning("Some weights are too large for float16, so the arena holds float32")
            rank_plan = RankPlan(replace(config, dtype="float32"), group.shard.rank, spec)
        self.backend = backend = Backend.choose(config, rank_plan.dtype)

        self.capacity = rank_plan.capacity(rank_plan.arena_bytes or self._spare_bytes(rank_plan))
        pages, max_model_len = self.capacity.pages, self.capacity.max_model_len
        logger.info("The arena has %d pages, %.0f MiB", pages, pages * rank_plan.page_bytes / 2**20)
        if max_model_len < rank_plan.max_model_len:
            logger.warning(
                "The arena limits sequences to %d tokens; --cache-memory raises it", max_model_len
            )
        self.arena = torch.empty(
            pages, rank_plan.page_elements, dtype=backend.storage_dtype, device=backend.device
        )
        cache = self.arena.view(pages, *rank_plan.page_shape)
        self.input_batch = InputBatch(
            backend, cache, config.max_num_seqs, max_model_len, rank_plan.state_pages
        )
        self.pool = AdapterPool(
            self.arena, rank_plan.layout, rank_plan.adapter_slots, backend.lora_kernels, group
        )
        self.loader = AdapterLoader(self.pool, weights, backend, config, reports)
        self.sampler = Sampler(backend, self.input_batch.tokens)

        self._warm_up(spec.hidden.width)
        self.pipelined = config.on_gpu if config.pipelined is None else config.pipelined
        self.graphs = None
        if self.pipelined:
            self.graphs = DecodeGraphs(
                self.model, self.input_batch, self.pool, backend, spec.hidden.width
            )

    def launch(self, step: SchedulerOutput) -> Readback:
        """Start a step. On a GPU this only queues the work; on a CPU it runs the step to the end.

        Call this from the step loop. Only rank 0's `Readback` contains results.
        """
        # Apply the page copies first, since a load may have been given pages that a copy uses.
        self.input_batch.apply(step)
        for load in step.loads:
            self.loader.start(load)
        if not step.chunks:
            return Readback()
        with nullcontext() if self.backend.on_gpu else self.loader.pacer.step():
            return self._compute(step)

    def _compute(self, step: SchedulerOutput) -> Readback:
        readback, rows = Readback(), self.input_batch.rows(step.chunks)
        hidden = self._forward(rows)
        for chunk, first in zip(step.chunks, rows.firsts.tolist(), strict=True):
            if chunk.logprob_rows:
                scored = slice(first, first + chunk.logprob_rows)
                self._score_prompt(hidden[scored], rows.slots[scored], chunk, readback)
        if sampled_chunks := [chunk for chunk in step.chunks if chunk.samples]:
            last = (rows.firsts + rows.counts - 1)[[chunk.samples for chunk in step.chunks]]
            logits = self._logits(hidden[self.backend.upload(last)], rows.slots[last])
            sequences, masks = self.input_batch.new_sequences, step.masks
            sample_rows = [
                SampleRow(sequences[c.req_index], c.start + c.rows, masks.get(c.req_index, b""))
                for c in sampled_chunks
            ]
            self._sample(logits, sample_rows, readback)
        readback.fence = self.backend.fence()
        return readback

    def _forward(self, rows: TokenRows) -> Tensor:
        """Embed the rows' tokens and run the decoder. Returns `[rows, hidden]`."""
        req_indices, positions = self.backend.upload(np.stack([rows.req_indices, rows.positions]))
        x = self.model.vocabulary.embed(
            self.input_batch.tokens[req_indices, positions], self.pool.vocabularies(rows.slots)
        )
        # Graphs serve only the steps in which every sequence has one row.
        if self.graphs and len(rows.counts) == len(rows) <= self.graphs.max_rows:
            return self.graphs(x, rows)
        lora = LoraBatch.of(self.pool, rows.slots, self.backend.upload)
        return self.model(x, ForwardBatch(self.input_batch.metadata(rows), lora))

    def _logits(self, hidden: Tensor, slots: Column) -> Tensor:
        return self.model.vocabulary.logits(hidden, self.pool.vocabularies(slots))

    def _score_prompt(
        self, hidden: Tensor, slots: Column, chunk: Chunk, readback: Readback
    ) -> None:
        """Compute a chunk's prompt logprobs, `HEAD_ROWS` rows at a time to limit memory."""
        alternatives = self.input_batch.new_sequences[chunk.req_index].sampling.prompt_logprobs or 0
        following = self.input_batch.tokens[chunk.req_index, chunk.start + 1 :][
            : chunk.logprob_rows
        ]
        for start in range(0, chunk.logprob_rows, HEAD_ROWS):
            some = slice(start, start + HEAD_ROWS)
            logits = self._logits(hidden[some], slots[some])  # a collective, so every rank runs it
            if self.is_leader:
                scores = LogprobsTensors(logits, following[some], [alternatives] * len(logits))
                readback.prompt_logprobs.append((chunk.req_index, scores))

    def _sample(self, logits: Tensor, sample_rows: list[SampleRow], readback: Readback) -> None:
        """Sample a token for each row, and write it to every rank's `InputBatch.tokens`."""
        # Only rank 0 samples, and it broadcasts the tokens, so that the ranks cannot diverge.
        if self.is_leader:
            tokens = self._choose(logits, sample_rows, readback)
        else:
            tokens = logits.new_empty(len(sample_rows), dtype=torch.int32)
        req_indices, positions = self.backend.upload(
            np.array([(row.new_sequence.req_index, row.position) for row in sample_rows])
        ).T
        self.input_batch.tokens[req_indices, positions] = self.group.broadcast(tokens)

    def _choose(self, logits: Tensor, sample_rows: list[SampleRow], readback: Readback) -> Tensor:
        """Run the sampler on rank 0, and start reading back the tokens and requested logprobs."""
        req_indices = [sample_row.new_sequence.req_index for sample_row in sample_rows]
        asked = {
            i: row.sampling.logprobs
            for i, row in enumerate(sample_rows)
            if row.sampling.logprobs is not None
        }
        index = self.backend.upload(list(asked))
        # The sampler overwrites `logits`, so first copy the rows whose logprobs are needed.
        raw_logits, finite = logits[index], logits.amax(1).isfinite()
        tokens = self.sampler(logits, sample_rows)
        readback.tokens = req_indices, to_host(torch.where(finite, tokens, NOT_FINITE))
        if asked:
            scores = LogprobsTensors(raw_logits, tokens[index], list(asked.values()))
            readback.logprobs = [req_indices[i] for i in asked], scores
        return tokens

    def _warm_up(self, width: int) -> None:
        """Run the kernels on padding rows, so that no request waits for JIT compilation."""
        logger.info("Preparing kernels; the first start compiles them")
        # The GPU's LoRA kernels are compiled for two tile heights, chosen by the batch size.
        for count in (1, 1024) if self.backend.on_gpu else (1,):
            lora = LoraBatch.for_capture(
                self.pool, count, self.pool.all_needs(low_rank=True, affine=True)
            )
            x = self.arena.new_zeros(count, width, dtype=self.backend.compute_dtype)
            self.model(x, ForwardBatch(self.input_batch.padding(count, prefill_tiles=1), lora))
        # This kernel serves adapters on the embedding and the head, which the passes above skip.
        self.pool.kernels.project(
            x[:1, :ROW_ALIGN].contiguous(), self.arena, self.backend.upload([0]), ROW_ALIGN, 1
        )

    def _spare_bytes(self, rank_plan: RankPlan) -> int:
        """The bytes of GPU memory left for the arena, as the minimum over the group's ranks."""
        self.group.all_reduce(self.backend.upload([0]))  # NCCL allocates its buffers on first use
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        allowed = int(total * rank_plan.config.gpu_memory_utilization)
        spare = allowed - (total - free) - rank_plan.workspace_bytes
        return int(self.group.all_gather(self.backend.upload([spare], torch.int64)).min())
