"""Graphs on a CPU that behave as CUDA's do: Python runs once, at the capture.

A replay repeats the recorded launches with the same scalars, grids and tensors, so a value that was
frozen at the capture gives a wrong answer here too.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a capture cannot read a value back to the host")
        run = partial(operation, *arguments, **options or {})
        results = run()

        def launch():
            for fixed, new in zip(tree_leaves(results), tree_leaves(run()), strict=True):
                fixed.copy_(new)

        name = operation.overloadpacket.__name__
        if not (operation.is_view or "empty" in name or name == "set_"):
            self.launches.append(launch)
        return results


@contextmanager
def capturing(_backend):
    """In place of `worker.runner.graphs.capturing`, for Triton's kernels in its interpreter."""

    def capture(work):
        def record(*arguments, **options):
            recorder.launches.append(partial(run, *arguments, **options))

        recorder, run = _Recorder(), InterpretedFunction.run
        with recorder, patch.object(InterpretedFunction, "run", record):
            work()
        return lambda: [launch() for launch in recorder.launches]

    yield capture
