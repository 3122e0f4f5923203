"""A rank's errors in one line, and what the errors of a group's ranks mean together."""

import re
from collections.abc import Sequence

from cluster.control.messages import ReplicaFailure

# How torch, cuBLAS, NCCL and Triton begin the report of a fault on the card.
CUDA_FAULT = re.compile(r"cuda( error| out of memory|\])", re.IGNORECASE)


class RankError(RuntimeError):
    """A rank's unexpected error, as its type and first line. Unpickling it loads no torch."""


class CudaError(RankError):
    """A `RankError` that reports a fault on the rank's own GPU."""


def summarize(error: Exception) -> RankError:
    """Keep the first line, because the last lines of a CUDA error are only advice on debugging."""
    first_line = str(error).strip().partition("\n")[0]
    kind = CudaError if CUDA_FAULT.search(str(error)) else RankError
    return kind(f"{type(error).__name__}: {first_line}")


def likeliest_cause(raised: Sequence[BaseException]) -> BaseException:
    """Of several ranks' errors, prefer a CUDA fault or a refusal to its peers' broken links."""
    causes = (error for error in raised if isinstance(error, CudaError | ValueError))
    return next(causes, raised[0])


def group_failure(raised: Sequence[BaseException], died: int) -> ReplicaFailure:
    """The failure of a group in which some ranks `raised`, and `died` others lost their process.

    A killed rank makes its peers raise, and that is no crash. A CUDA fault is one even if ranks
    died too, because NCCL aborts the peers of a failed rank.
    """
    cause = likeliest_cause(raised) if raised else None
    if cause is None or (died and not isinstance(cause, CudaError)):
        return ReplicaFailure("a rank died")
    text = str(cause) if isinstance(cause, RankError) else repr(cause)
    return ReplicaFailure(f"a rank raised {text:.300}", crashed=True)
