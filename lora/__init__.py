"""Adapters: their geometry, their files, their pages and their kernels."""
