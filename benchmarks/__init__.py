"""Benchmarks for developers, run from a clone. `polyrank bench` is in `deploy/bench`."""
