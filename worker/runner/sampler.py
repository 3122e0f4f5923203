"""Samples tokens from logits on the device, with no synchronization with the host."""

import hashlib
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worker.backend import Backend
from worker.messages import SamplingParams
from worker.scheduler.step import NewSequence

GREEDY_BELOW = 1e-5  # a lower temperature means greedy decoding
# Penalties, sampling and logprobs take several copies of a row's logits. To bound that memory, they
# work on about this many logits at a time.
VALUES_AT_ONCE = 1 << 23
ANY_TOKEN = -1  # pads a bad word
RULED_OUT = -9999.0  # the processed logprob of a token that cannot be sampled, as vLLM reports it


def rows_at_once(logits: Tensor) -> int:
    return max(1, VALUES_AT_ONCE // logits.shape[1])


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
        self._upload, self._kernels = backend.upload, backend.kernels
        self._history = history  # `InputBatch.tokens`: [max_num_seqs, max_model_len]
        self._word_table = lru_cache(len(history))(self._upload_words)

    def __call__(self, logits: Tensor, sample_rows: list[SampleRow]) -> Tensor:
        """Sample `[rows]` int32 tokens from `[rows, vocabulary]` logits, which are overwritten."""
        step, size = rows_at_once(logits), logits.shape[1]
        for first in range(0, len(logits), step):
            self._penalise(logits[first : first + step], sample_rows[first : first + step])
        self._bias(logits, sample_rows)
        self._ban_words(logits, sample_rows)
        self._mask(logits, sample_rows)
        tokens, by_candidates = _argmax(logits), defaultdict(list)
        for row, sample_row in enumerate(sample_rows):
            if sample_row.sampling.temperature >= GREEDY_BELOW:
                by_candidates[_candidates(sample_row.sampling.top_k, size)].append(row)
        for candidates, rows in by_candidates.items():
            for some in (rows[first : first + step] for first in range(0, len(rows), step)):
                index, chosen = self._upload(some), [sample_rows[row] for row in some]
                tokens[index] = self._sample(logits[index], chosen, candidates)
        return tokens.int()

    def process_logprobs(
        self, raw: Tensor, logits: Tensor, tokens: Tensor, sample_rows: list[SampleRow],
        rows: list[int],
    ) -> None:  # fmt: skip
        """Where a request asks for it, replace `raw` by the logprobs that were sampled from.

        `raw` has the model's logits of `rows`. `logits` and `tokens` are as `__call__` left them.
        """
        asked = [at for at, row in enumerate(rows) if sample_rows[row].sampling.processed_logprobs]
        for first in range(0, len(asked), step := rows_at_once(logits)):
            at = self._upload(some := asked[first : first + step])
            index = self._upload([rows[own] for own in some])
            samplings = [sample_rows[rows[own]].sampling for own in some]
            kept = self._truncated(logits[index], tokens[index, None].long(), samplings)
            logprobs = kept.log_softmax(1).clamp(min=RULED_OUT)
            raw[at] = logprobs.masked_fill(raw[at].isneginf(), -torch.inf)

    def _truncated(self, logits: Tensor, tokens: Tensor, samplings: list[SamplingParams]) -> Tensor:
        """The logits after temperature, top-k, top-p and min-p. A greedy row's are unchanged."""
        size = logits.shape[1]
        temperature, top_k, top_p, min_p = self._columns([
            (s.temperature, min(s.top_k or size, size), s.top_p, s.min_p)
            if s.temperature >= GREEDY_BELOW else (1, size, 1, 0)
            for s in samplings
        ])  # fmt: skip
        logits = logits / temperature
        if not any(s.top_k or s.top_p < 1 or s.min_p for s in samplings):
            return logits
        ranked, order = logits.sort(descending=True, stable=True)
        is_cut = ranked < ranked.gather(1, top_k.long() - 1)
        shares = ranked.masked_fill(is_cut, -torch.inf).softmax(1)
        is_cut |= (shares.cumsum(1) - shares >= top_p) & (top_p < 1)
        is_cut |= shares < min_p * shares[:, :1]
        is_cut &= order != tokens  # at a boundary, the sampling kernel may round the other way
        return logits.masked_fill(is_cut.scatter(1, order, is_cut), -torch.inf)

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

    def _ban_words(self, logits: Tensor, sample_rows: list[SampleRow]) -> None:
        """Ban the last token of each bad word whose other tokens end the output."""
        by_words = defaultdict(list)
        for row, (sequence, position, _) in enumerate(sample_rows):
            if words := sequence.sampling.bad_words:
                by_words[words].append((row, sequence.req_index, sequence.prompt_length, position))
        for words, entries in by_words.items():
            table = self._word_table(words)
            rows, req_indices, first, end = self._upload(entries, torch.int64)[:, :, None].unbind(1)
            positions = end + torch.arange(1 - table.shape[1], 0, device=logits.device)
            latest = self._history[req_indices, positions.clamp(min=0)]
            latest = latest.masked_fill(positions < first, ANY_TOKEN)[:, None]
            matches = ((latest == table[:, :-1]) | (table[:, :-1] == ANY_TOKEN)).all(2)
            bans = torch.where(matches, -torch.inf, 0.0)
            logits.index_put_((rows, table[:, -1]), bans, accumulate=True)

    def _upload_words(self, words: tuple[tuple[int, ...], ...]) -> Tensor:
        """`[words, longest]`, with shorter words padded at their start."""
        longest = max(map(len, words))
        return self._upload([(ANY_TOKEN,) * (longest - len(w)) + w for w in words], torch.int64)

    def _mask(self, logits: Tensor, sample_rows: list[SampleRow]) -> None:
        """Ban the tokens that a row's grammar or `allowed` forbids, and any past its end."""
        each = (own.mask or own.sampling.allowed for own in sample_rows)
        masks = {row: mask for row, mask in enumerate(each) if mask}
        if not masks:
            return
        size = logits.shape[1]
        width = -(-size // 8)
        joined = bytearray().join(mask[:width].ljust(width, b"\0") for mask in masks.values())
        packed = self._upload(np.frombuffer(joined, np.uint8).reshape(-1, width, 1), torch.uint8)
        bits = self._upload([1 << bit for bit in range(8)], torch.uint8)
        forbidden, index = (packed & bits).flatten(1)[:, :size] == 0, self._upload(list(masks))
        logits[index] = logits[index].masked_fill(forbidden, -np.inf)

    def _sample(self, logits: Tensor, sample_rows: list[SampleRow], candidates: int) -> Tensor:
        """Apply temperature, top-k, top-p and min-p, and sample by inverting the row's CDF.

        With `candidates`, only that many of each row's best tokens are looked at.
        """
        samplings, tokens = [sample_row.sampling for sample_row in sample_rows], None
        options = list(zip(*((s.temperature, s.top_p, s.min_p) for s in samplings), strict=True))
        temperature, top_p, min_p = self._upload(options, torch.float32)
        if candidates:
            best, tokens = logits.topk(candidates)
            kth = best.gather(1, self._upload([[s.top_k - 1] for s in samplings], torch.int64))
            # In the order of their ids, tokens are drawn as they would be from the whole row.
            tokens, order = tokens.sort()
            logits = best.masked_fill(best < kth, -torch.inf).gather(1, order)
        uniform = self._upload([sample_row.uniform for sample_row in sample_rows], torch.float64)
        probabilities = (logits / temperature[:, None]).softmax(1)
        picks = self._kernels.sample(probabilities, top_p, min_p, uniform)
        return picks if tokens is None else tokens.gather(1, picks[:, None])[:, 0]


def _candidates(top_k: int, size: int) -> int:
    """How many tokens to select for a row's `top_k`, or 0 if that keeps them all.

    As in transformers, tokens that tie with the k-th are kept, so there is room for those. The
    number depends on the row alone, so that no other request changes its token.
    """
    return min(max(128, 2 << top_k.bit_length()), size) if 0 < top_k < size else 0


def _argmax(x: Tensor) -> Tensor:
    # On a CPU, NumPy's argmax uses SIMD and torch's does not.
    return torch.from_numpy(x.numpy().argmax(1)) if x.is_cpu else x.argmax(1)
