"""The register-tiled product behind the CPU's base projections, LoRA expand and attention."""

from lora.kernels.simd import (
    LANES,
    View,
    broadcast,
    fma,
    inline,
    load,
    load_first,
    prefetch,
    store,
    zeros,
)

TILE_ROWS = 6  # twelve of AVX2's sixteen registers hold the sums


@inline
def multiply(
    out: View, x: View, w: View, rows: int, depth: int, cols: int, add: bool, ahead: int
) -> None:
    """Store `x[:rows, :depth] @ w[:depth, :cols]` in `out`, or `add` it.

    Rows of `w` are read up to the next multiple of `LANES`. What lies `ahead` elements further on
    is prefetched, because hardware prefetchers follow these short runs poorly.
    """
    for row in range(0, rows, TILE_ROWS):
        # Each branch passes a constant, so the compiler drops the sums that it does not need.
        left = rows - row
        if left >= 6:
            _tile(out, x, w, row, 6, depth, cols, add, ahead)
        elif left == 5:
            _tile(out, x, w, row, 5, depth, cols, add, ahead)
        elif left == 4:
            _tile(out, x, w, row, 4, depth, cols, add, ahead)
        elif left == 3:
            _tile(out, x, w, row, 3, depth, cols, add, ahead)
        elif left == 2:
            _tile(out, x, w, row, 2, depth, cols, add, ahead)
        else:
            _tile(out, x, w, row, 1, depth, cols, add, ahead)


@inline
def _tile(
    out: View, x: View, w: View, row: int, rows: int, depth: int, cols: int, add: bool, ahead: int
) -> None:
    # Surplus sums repeat the last row and are never stored.
    last = row + rows - 1
    r1, r2, r3, r4 = min(row + 1, last), min(row + 2, last), min(row + 3, last), min(row + 4, last)
    for col in range(0, cols, LANES):
        count = min(cols - col, LANES)
        s0 = s1 = s2 = s3 = s4 = s5 = zeros()
        if add:
            s0, s1 = load_first(out, row, col, count), load_first(out, r1, col, count)
            s2, s3 = load_first(out, r2, col, count), load_first(out, r3, col, count)
            s4, s5 = load_first(out, r4, col, count), load_first(out, last, col, count)
        for k in range(depth):
            prefetch(w, k, col + ahead)
            weights = load(w, k, col)
            s0 = fma(broadcast(x, row, k), weights, s0)
            s1 = fma(broadcast(x, r1, k), weights, s1)
            s2 = fma(broadcast(x, r2, k), weights, s2)
            s3 = fma(broadcast(x, r3, k), weights, s3)
            s4 = fma(broadcast(x, r4, k), weights, s4)
            s5 = fma(broadcast(x, last, k), weights, s5)
        for i, sums in enumerate((s0, s1, s2, s3, s4, s5)):
            if i < rows:
                store(out, row + i, col, count, sums)
