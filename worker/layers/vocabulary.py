"""The token embedding and the LM head, both sharded across ranks along the vocabulary."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from lora.layout import SCORE, Axis, Module
from lora.memory.vocabulary import VocabularyUpdate
from worker.layers.builder import LayerBuilder

# The runs of rows whose adapter changes the embedding or the head, each with that change.
Adapted = list[tuple[slice, VocabularyUpdate]]


class Vocabulary:
    def __init__(self, build: LayerBuilder) -> None:
        spec, lora_targets = build.spec, build.spec.lora_targets
        self.backend, self.group, self.size = build.backend, build.group, spec.vocabulary.width
        self.first, self.cap = spec.vocabulary.take(build.shard).start, spec.logit_cap
        # Round the embedding scale to the activation dtype, as transformers does.
        self.gain = torch.tensor(spec.embedding_gain, dtype=build.backend.compute_dtype).item()
        embedding, head = (
            Module(name, (spec.vocabulary,)) for name in (lora_targets.embedding, lora_targets.head)
        )
        self.embedding = build.table(embedding, spec.hidden)
        self.logit_gain, self.substitutes = spec.logit_gain, spec.substitutes
        self.per_layer, self.input_width = None, spec.input_width
        if own := spec.per_layer_inputs:
            features = own.projection.modules[0].outputs[0]
            self.per_layer = build.table(Module(own.table, (spec.vocabulary,)), features)
        # Tied weights have one stored name, so they are read only once.
        stored = {build.weights.stored_name(f"{m.name}.weight") for m in (embedding, head)}
        (weight,) = [self.embedding] if len(stored) == 1 else build.matrices((head,), spec.hidden)
        self.head, self.generates = build.kernels.pack(weight), spec.tied or len(stored) == 2
        self.score: tuple[Tensor, ...] = ()  # a classifier's weight, and any bias
        if spec.labels:
            score = Module(SCORE, (Axis("labels", spec.labels),))
            self.score = (build.vector(score, ".weight", spec.hidden.width),)
            self.score += (build.vector(score, ".bias"),) if spec.score_bias else ()

    def embed(self, tokens: Tensor, adapted: Adapted) -> Tensor:
        """The decoder's input for `[rows]` token ids, the same on every rank."""
        for token, substitute in self.substitutes:
            tokens = tokens.masked_fill(tokens == token, substitute)
        x = self._look_up(self.embedding, tokens)
        for rows, update in adapted:
            update.adapt_embedding(x[rows], tokens[rows])
        x = x if self.gain == 1 else x * self.gain
        if self.per_layer is not None:
            return torch.cat([x, self._look_up(self.per_layer, tokens)], dim=1)
        return x if x.shape[1] == self.input_width else pad(x, (0, self.input_width - x.shape[1]))

    def scores(self, hidden: Tensor, adapted: Adapted) -> Tensor:
        """The `[rows, labels]` float32 output of a classifier, for rows of one adapter or none."""
        own = adapted[0][1].scores(hidden) if adapted else None
        return linear(hidden.float(), *self.score) if own is None else own

    def _look_up(self, table: Tensor, tokens: Tensor) -> Tensor:
        local = tokens - self.first
        # Clamp ids outside this rank's shard. Another rank supplies their embeddings, or the
        # adapter does if it added the token.
        held = local.clamp(0, len(table) - 1)
        x = table[held].to(self.backend.compute_dtype)
        return (
            self.group.all_reduce(x * (held == local)[:, None]) if self.group.shard.size > 1 else x
        )

    def logits(self, hidden: Tensor, adapted: Adapted) -> Tensor:
        """The `[rows, vocabulary]` float32 logits, gathered on every rank.

        Adapters can add tokens, so the width is that of the largest vocabulary among the rows. Each
        row is `-inf` beyond its own vocabulary.
        """
        logits = self.group.all_gather(self.backend.kernels.linear(hidden, self.head))
        logits = logits[:, : self.size].float()
        if (added := max((update.size for _, update in adapted), default=0) - self.size) > 0:
            logits = pad(logits, (0, added))
        for rows, update in adapted:
            update.adapt_logits(logits[rows], hidden[rows])
        if self.logit_gain != 1:
            logits *= self.logit_gain
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        if any(update.size != self.size for _, update in adapted):
            sizes = logits.new_full((len(logits), 1), self.size, dtype=torch.int32)
            for rows, update in adapted:
                sizes[rows] = update.size
            logits.masked_fill_(
                torch.arange(logits.shape[1], device=logits.device) >= sizes, -torch.inf
            )
        return logits
