"""Top-p and min-p sampling in Triton, with one program for each row and no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each pass of the search for top-p's threshold finds three of its bits. A probability is at most 1,
# so its float32 form has 30.
PASSES, PIVOTS = tl.constexpr(10), tl.constexpr(8)


def sample(probabilities: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor) -> Tensor:
    rows, size = probabilities.shape
    picks = probabilities.new_empty(rows, dtype=torch.int64)
    _sample[(rows,)](picks, probabilities, top_p, min_p, uniform, size, block=2048, num_warps=8)
    return picks


@triton.jit
def _threshold(row: tl.tensor, size: int, mass: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """Return the largest value of the row such that it and all larger ones sum to `mass`, or more.

    Positive floats are ordered as their bits are, so this is a search over integers.
    """
    bits, digits = tl.zeros((), tl.int32), tl.arange(0, PIVOTS)
    for level in range(PASSES):
        shift = 3 * (PASSES - 1 - level)
        pivots = (bits + (digits << shift)).to(tl.float32, bitcast=True)[:, None]
        sums = tl.zeros((PIVOTS, block), tl.float32)
        for start in range(0, size, block):
            i = start + tl.arange(0, block)[None, :]
            x = tl.load(row + i, mask=i < size, other=0)
            sums += tl.where(x >= pivots, x, 0)
        totals = tl.sum(sums, 1)
        bits += tl.max(tl.where((totals >= mass) & (totals > 0), digits, 0)) << shift
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _sum_above(
    row: tl.tensor, size: int, floor: tl.tensor, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sum of the row's values above `floor`, and its largest value."""
    sums, peaks = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.float32)
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        x = tl.load(row + i, mask=i < size, other=0)
        sums, peaks = sums + tl.where(x > floor, x, 0), tl.maximum(peaks, x)
    return tl.sum(sums), tl.max(peaks)


@triton.jit
def _invert_cdf(
    row: tl.tensor, size: int, floor: tl.tensor, ties: tl.tensor, least: tl.tensor,
    mass: tl.tensor, block: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the last kept column that has at most `mass` before it, and the sum of all kept ones.

    Kept are the values above `floor` and the first `ties` that equal it, but none below `least`.
    """
    pick, tied_before, total = 0, 0, tl.zeros((), tl.float64)
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        x = tl.load(row + i, mask=i < size, other=0)
        is_tied = (x == floor).to(tl.int32)
        is_kept = (x > floor) | ((x == floor) & (tied_before + tl.cumsum(is_tied, 0) <= ties))
        x = tl.where(is_kept & (x >= least), x, 0)
        is_reached = (x > 0) & (tl.cumsum(x, 0) - x <= (mass - total).to(tl.float32))
        pick = tl.maximum(pick, tl.max(tl.where(is_reached, i, 0)))
        # The total is float64, or rounding would lose the long tail of a large vocabulary.
        tied_before, total = tied_before + tl.sum(is_tied), total + tl.sum(x).to(tl.float64)
    return pick, total


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["top_p", "min_p"])
def _sample(
    picks: tl.tensor, probabilities: tl.tensor, top_p: tl.tensor, min_p: tl.tensor,
    uniform: tl.tensor, size: int, block: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = probabilities + index * size
    share, draw = tl.load(top_p + index), tl.load(uniform + index)
    floor, ties = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    total, peak = _sum_above(row, size, floor, block)
    if share < 1:
        floor = _threshold(row, size, share * total, block)
        above, _ = _sum_above(row, size, floor, block)
        ties = tl.maximum(tl.ceil((share * total - above) / floor), 1)
    least = tl.load(min_p + index) * peak
    _, kept = _invert_cdf(row, size, floor, ties, least, draw, block)
    pick, _ = _invert_cdf(row, size, floor, ties, least, draw * kept, block)
    tl.store(picks + index, pick)
