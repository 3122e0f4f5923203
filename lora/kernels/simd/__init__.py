"""What the CPU kernels are built from: Numba settings, LLVM vectors and register tiles."""
