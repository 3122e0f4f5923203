"""The card that kernels are launched on, which decides some of their tile sizes."""

from functools import cache

import torch

AMPERE, HOPPER, BLACKWELL = 8, 9, 10  # Data-centre cards. The RTX 50 series is 12


@cache
def generation() -> int:
    """The major compute capability of this process's GPU. Triton's interpreter counts as Ampere."""
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else AMPERE
