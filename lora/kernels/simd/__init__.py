"""Building blocks of the CPU kernels: Numba settings, LLVM vector code and tiled products."""
