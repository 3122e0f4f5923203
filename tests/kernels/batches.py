"""Inputs for the attention and recurrent kernels, with no engine."""

import torch

from worker.kv_layout import GroupLayout
from worker.runner.input_batch import InputBatch
from worker.scheduler.step import Chunk


def input_batch(backend, pages, sequences, length, state_pages=0):
    """`pages` is `[pages, layers, *a block's shape]`. Sequences get them in a random order."""
    count, layers, *shape = pages.shape
    groups = [GroupLayout(tuple(shape), layers, layers)]
    inputs = InputBatch(backend, pages.flatten(1), groups, sequences, length, state_pages)
    own, (table,) = torch.randperm(count).view(sequences, -1), inputs.block_tables
    table.copy_(layers * own[:, : table.shape[1]])
    inputs.state_pages.copy_(own[:, :state_pages])
    return inputs


def metadata(inputs, *spans):
    """Each span is a chunk's sequence, first position and rows."""
    return inputs.metadata(inputs.tables(inputs.rows([Chunk(*span, True, 0) for span in spans])))[0]
