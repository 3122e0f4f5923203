"""Samples tokens from logits on the device, with no synchronization with the host."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worker.backend import Backend
from worker.messages import SamplingParams
from worker.scheduler.step import NewSequence

GREEDY_BELOW = 1e-5  # a lower temperature means greedy decoding


class SampleRow(NamedTuple):
    """One token to sample: its sequence, and the position that the token will take."""

    new_sequence: NewSequence
    position: int
    mask: bytes = b""  # the grammar's bitmask of allowed tokens; empty allows all

    @property
    def sampling(self) -> SamplingParams:
        return self.new_sequence.sampling

    @property
    def uniform(self) -> float:
        """A random number in [0, 1) that depends on the seed and position, not on the batch."""
        digest = hashlib.blake2b(b"%d %d" % (self.sampling.seed, self.position), digest_size=6)
        return int.from_bytes(digest.digest()) / 2**48


class Sampler:
    """Applies penalties, logit biases and grammar masks, and then samples.

    Each option is computed only for the rows that use it.
    """

    def __init__(self, backend: Backend, history: Tensor) -> None:
        self._upload = backend.upload
        self._history = history  # `InputBatch.tokens`: [max_num_seqs, max_model_len]

    def __call__(self, logits: Tensor, sample_rows: list[SampleRow]) -> Tensor:
        """Sample `[rows]` int32 tokens from `[rows, vocabulary]` logits, which are overwritten."""
        self._penalise(logits, sample_rows)
        self._bias(logits, sample_rows)
        self._mask(logits, sample_rows)
        tokens = _argmax(logits)
        if rows := [
            i
            for i, sample_row in enumerate(sample_rows)
            if sample_row.sampling.temperature >= GREEDY_BELOW
        ]:
            index = self._upload(rows)
            tokens[index] = self._sample(logits[index], [sample_rows[i] for i in rows])
        return tokens.int()

    def _columns(self, rows: list[tuple[float, ...]]) -> tuple[Tensor, ...]:
        """Upload one tuple for each row, and return each field as a `[rows, 1]` tensor."""
        return self._upload(rows, torch.float32)[:, :, None].unbind(1)

    def _penalise(self, logits: Tensor, sample_rows: list[SampleRow]) -> None:
        penalties = {
            row: (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
            for row, s in enumerate(sample_row.sampling for sample_row in sample_rows)
            if s.repetition_penalty != 1 or s.frequency_penalty or s.presence_penalty
        }
        if not penalties:
            return
        chosen = [sample_rows[row] for row in penalties]
        index = self._upload(list(penalties))
        repetition, frequency, presence = self._columns(list(penalties.values()))
        prompt_end, end = self._columns(
            [(r.new_sequence.prompt_length, r.position) for r in chosen]
        )
        req_indices = self._upload([r.new_sequence.req_index for r in chosen])
        longest = max(r.position for r in chosen)
        # Entries past a sequence's end are stale, and may be another adapter's added tokens, which
        # lie outside these logits. Clamp them to valid indices; `counts` ignores them.
        tokens = self._history[req_indices, :longest].long().clamp(max=logits.shape[1] - 1)
        at, scores = torch.arange(longest, device=logits.device), logits[index]

        def counts(where: Tensor) -> Tensor:
            return torch.zeros_like(scores).scatter_add_(1, tokens, where.float())

        # The repetition penalty counts the prompt too, as in transformers. The frequency and
        # presence penalties count only the output, as in OpenAI's API.
        damped = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(counts(at < end) > 0, damped, scores)
        generated = counts((at >= prompt_end) & (at < end))
        logits[index] = scores - frequency * generated - presence * (generated > 0)

    def _bias(self, logits: Tensor, sample_rows: list[SampleRow]) -> None:
        """Add `logit_bias`, and ban suppressed tokens and, before `min_tokens`, stop tokens."""
        biases: dict[tuple[int, int], float] = {}
        for row, sample_row in enumerate(sample_rows):
            sampling = sample_row.sampling
            biases |= {(row, token): bias for token, bias in sampling.logit_bias.items()}
            generated = sample_row.position - sample_row.new_sequence.prompt_length
            banned = sampling.suppressed
            if generated == 0:
                banned |= sampling.suppressed_first
            if generated < sampling.min_tokens:
                banned |= sampling.stop_tokens
            biases |= {(row, token): -np.inf for token in banned}
        if biases:
            rows, tokens = self._upload(list(biases)).T
            logits[rows, tokens] += self._upload(list(biases.values()), torch.float32)

    def _mask(self, logits: Tensor, sample_rows: list[SampleRow]) -> None:
        """Ban the tokens that a row's grammar mask forbids, including any past the mask's end."""
        if not (
            masks := {
                row: sample_row.mask
                for row, sample_row in enumerate(sample_rows)
                if sample_row.mask
            }
        ):
            return
        size = logits.shape[1]
        width = -(-size // 8)
        joined = bytearray().join(mask[:width].ljust(width, b"\0") for mask in masks.values())
        packed = self._upload(np.frombuffer(joined, np.uint8).reshape(-1, width, 1), torch.uint8)
        bits = self._upload([1 << bit for bit in range(8)], torch.uint8)
        forbidden, index = (packed & bits).flatten(1)[:, :size] == 0, self._upload(list(masks))
        logits[index] = logits[index].masked_fill(forbidden, -np.inf)

    def _sample(self, logits: Tensor, sample_rows: list[SampleRow]) -> Tensor:
        """Apply temperature, top-k, top-p and min-p, and sample by inverting the row's CDF."""
        size = logits.shape[1]
        (temperature,) = self._columns(
            [(sample_row.sampling.temperature,) for sample_row in sample_rows]
        )
        probabilities = (logits / temperature).softmax(1)
        limits = {
            row: (min(s.top_k or size, size), s.top_p, s.min_p)
            for row, s in enumerate(sample_row.sampling for sample_row in sample_rows)
            if s.top_k or s.top_p < 1 or s.min_p
        }
        if limits:
            index = self._upload(list(limits))
            probabilities[index] = _truncate(
                probabilities[index], *self._columns(list(limits.values()))
            )
        # Sum in float64, or rounding would lose the long tail of a large vocabulary.
        cumulative = probabilities.cumsum(1, dtype=torch.float64)
        uniform = self._upload([[sample_row.uniform] for sample_row in sample_rows], torch.float64)
        picks = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
        return picks[:, 0].clamp(max=size - 1)


def _truncate(probabilities: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Zero the probabilities that top-k, then top-p, then min-p exclude, without renormalizing.

    A token that ties with a kept token is kept too.
    """
    ranked = _descending(probabilities)
    cumulative, kth = ranked.cumsum(1), top_k.long() - 1
    within_p = (cumulative < top_p * cumulative.gather(1, kth)).sum(1, keepdim=True)
    floor = ranked.gather(1, torch.where(top_p < 1, within_p.minimum(kth), kth))
    return probabilities * (probabilities >= floor.maximum(min_p * ranked[:, :1]))


# On a CPU, NumPy's argmax and sort use SIMD and torch's do not, so these two helpers use NumPy.
def _argmax(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy().argmax(1)) if x.is_cpu else x.argmax(1)


def _descending(x: Tensor) -> Tensor:
    return torch.from_numpy(-np.sort(-x.numpy())) if x.is_cpu else x.sort(descending=True).values
