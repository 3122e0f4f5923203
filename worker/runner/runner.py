"""The model runner: runs the model on one rank, and samples."""

from itertools import chain, repeat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.batch import LoraBatch
from lora.directory import NO_ADAPTER, ROW_ALIGN
from lora.group import TPGroup
from lora.memory.pool import AdapterPool
from worker.backend import Backend
from worker.layers.batch import ForwardBatch
from worker.layers.decoder import Decoder
from worker.messages import Capacity, SamplingParams
from worker.rank_plan import RankPlan
from worker.runner.graphs import Graphs, PaddedBatch
from worker.runner.input_batch import Column, InputBatch, TokenRows
from worker.runner.readback import LogprobsTensors, Readback, to_host
from worker.runner.sampler import Sampler, SampleRow
from worker.scheduler.step import NOT_FINITE, Chunk, NewSequence, SchedulerOutput

Features = dict[tuple[int, int], Tensor]  # as in `SchedulerOutput`
HEAD_ROWS = 256  # prompt logprobs are computed for this many positions at a time


class ModelRunner:
    """Owns one rank's arena, adapter pool and sampler, and runs the model on them.

    Its methods run collectives, so every rank of a group must make the same calls in the same
    order. Steps are eager unless `graphs` is set.
    """

    def __init__(
        self,
        rank_plan: RankPlan,
        backend: Backend,
        model: Decoder,
        group: TPGroup,
        capacity: Capacity,
    ) -> None:
        self.config, self.backend, self.model = rank_plan.config, backend, model
        self.group, self.is_leader = group, group.shard.rank == 0
        self.arena = torch.empty(
            capacity.pages,
            rank_plan.page_elements,
            dtype=backend.storage_dtype,
            device=backend.device,
        )
        sizes = self.config.max_num_seqs, capacity.max_model_len, capacity.state_pages
        kv_arena = self.arena.view(rank_plan.kv_dtype)
        self.input_batch = InputBatch(
            backend, kv_arena, rank_plan.kv_layout.groups, *sizes, rank_plan.spec.vision
        )
        self._feature_width = rank_plan.spec.hidden.width * (1 + model.deepstack)
        self.pool = AdapterPool(
            self.arena, rank_plan.layout, rank_plan.adapter_slots, backend.lora_kernels, group
        )
        self.sampler = Sampler(backend, self.input_batch.tokens)
        self.graphs: Graphs | None = None

    def compute(self, step: SchedulerOutput) -> Readback:
        """Run a step whose sequences and pages `input_batch` has. On a GPU this only queues it."""
        readback, rows = Readback(), self.input_batch.rows(step.chunks)
        hidden = self.forward(rows, step.features)
        sampled, sample_rows = list[int](), list[SampleRow]()
        for chunk, first in zip(step.chunks, rows.firsts.tolist(), strict=True):
            if chunk.logprob_rows:
                scored = slice(first, first + chunk.logprob_rows)
                self._score_prompt(hidden[scored], rows.slots[scored], chunk, readback)
            if chunk.pools:
                self._pool(hidden[first:], rows.slots[first:], chunk, readback)
            if chunk.samples:
                sequence = self.input_batch.new_sequences[chunk.req_index]
                masks = chain(step.masks.get(chunk.req_index, ()), repeat(b""))
                for row in range(chunk.rows - len(chunk.draft) - 1, chunk.rows):
                    sampled.append(first + row)
                    sample_rows.append(SampleRow(sequence, chunk.start + row + 1, next(masks)))
        if sampled:
            logits = self._logits(hidden[self.backend.upload(sampled)], rows.slots[sampled])
            self._sample(logits, sample_rows, readback)
        readback.fence = self.backend.fence()
        return readback

    def forward(self, rows: TokenRows, features: Features) -> Tensor:
        """Embed the rows' tokens and run the decoder. Returns `[rows, hidden]`."""
        req_indices, positions = self.backend.upload(np.stack([rows.req_indices, rows.positions]))
        x = self.model.vocabulary.embed(
            self.input_batch.tokens[req_indices, positions], self.pool.vocabularies(rows.slots)
        )
        if len(placeholders := np.flatnonzero(rows.feature >= 0)):
            images = self._image_rows(rows, placeholders, features)
            x[self.backend.upload(placeholders), : self._feature_width] = images
        if self.graphs and (padded := self.graphs.find(rows)):
            return self.graphs(padded, x, rows)
        lora = LoraBatch.of(self.pool, rows.slots, self.backend.upload)
        metadata = self.input_batch.metadata(self.input_batch.tables(rows))
        return self.model(x, ForwardBatch(metadata, lora))

    def _image_rows(
        self, rows: TokenRows, placeholders: NDArray[np.intp], features: Features
    ) -> Tensor:
        """The features of a step's placeholder rows, which rank 0 sends to the other ranks."""
        values = torch.zeros(
            len(placeholders), self._feature_width, dtype=self.backend.compute_dtype
        )
        req_indices, positions = rows.req_indices[placeholders], rows.positions[placeholders]
        for req_index in {req_index for req_index, _ in features}:
            for image in self.input_batch.new_sequences[req_index].images:
                is_inside = (image.start <= positions) & (positions < image.end)
                if len(index := np.flatnonzero(is_inside & (req_indices == req_index))):
                    values[index] = features[req_index, image.start][
                        rows.feature[placeholders[index]]
                    ]
        return self.group.broadcast(self.backend.upload(values, values.dtype))

    def _logits(self, hidden: Tensor, slots: Column) -> Tensor:
        return self.model.vocabulary.logits(hidden, self.pool.vocabularies(slots))

    def _score_prompt(
        self, hidden: Tensor, slots: Column, chunk: Chunk, readback: Readback
    ) -> None:
        """Compute a chunk's prompt logprobs, `HEAD_ROWS` rows at a time to limit memory."""
        alternatives = self.input_batch.new_sequences[chunk.req_index].sampling.prompt_logprobs or 0
        following = self.input_batch.tokens[chunk.req_index, chunk.start + 1 :][: len(hidden)]
        for start in range(0, chunk.logprob_rows, HEAD_ROWS):
            some = slice(start, start + HEAD_ROWS)
            logits = self._logits(hidden[some], slots[some])  # a collective, so every rank runs it
            if self.is_leader:
                scores = LogprobsTensors(logits, following[some], [alternatives] * len(logits))
                readback.prompt_logprobs.append((chunk.req_index, scores))

    def _pool(self, hidden: Tensor, slots: Column, chunk: Chunk, readback: Readback) -> None:
        """Start reading back a chunk's pooled rows. `hidden` and `slots` begin at its first row."""
        pooling = self.input_batch.new_sequences[chunk.req_index].pooling
        assert pooling is not None
        bounds = np.array([pooling.positions.start, pooling.positions.stop]) - chunk.start
        rows = slice(*bounds.clip(0, chunk.rows).tolist())
        values = hidden[rows]
        if pooling.scored and len(values):  # a collective, so every rank runs it
            values = self.model.vocabulary.scores(values, self.pool.vocabularies(slots[rows]))
        if self.is_leader:
            values = values.to(torch.float32, copy=True)  # the next step may overwrite `hidden`
            summed = values.sum(0, keepdim=True) if pooling.summed else values
            readback.pooled[chunk.req_index] = to_host(summed)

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
            self.sampler.process_logprobs(raw_logits, logits, tokens, sample_rows, list(asked))
            scores = LogprobsTensors(raw_logits, tokens[index], list(asked.values()))
            readback.logprobs = list(asked), scores
        return tokens

    def warm_up(self, rows: int, sequences: int) -> None:
        """Run a step of padding with every kind of work, so that no request waits for a compiler.

        It samples for `sequences` of its `rows` rows. At the engine's limits, it takes as much
        memory as any step can.
        """
        needs, width = self.pool.all_needs(True, True), self.model.input_width
        padded = PaddedBatch(self.input_batch, self.pool, self.backend, (rows, rows > 1), needs)
        x = self.arena.new_zeros(rows, width, dtype=self.backend.compute_dtype)
        hidden = self.model(x, padded.batch)
        # This kernel serves adapters on the embedding and the head, which the pass above skips.
        self.arena[0] = 0
        self.pool.kernels.project(
            x[:1, :ROW_ALIGN].contiguous(), self.arena, self.backend.upload([0]), ROW_ALIGN, 1
        )
        last = self.input_batch.tokens.shape[1] - 1
        for top_k in (0, 20) if sequences else ():
            sampling = SamplingParams(
                temperature=1, top_k=top_k, top_p=0.9, presence_penalty=1, logprobs=20
            )
            sample_row = SampleRow(NewSequence(0, NO_ADAPTER, [], 0, sampling), last, b"\xff")
            logits = self._logits(hidden[:sequences], np.full(sequences, NO_ADAPTER, np.int32))
            self._sample(logits, [sample_row] * sequences, Readback())
