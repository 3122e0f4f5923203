"""LoRA adapters: reading PEFT files, storing adapters in pages, and applying them to a batch.

An adapter passes through these steps:

- `checkpoint` validates its files against a model's `layout.LoraTargets`, and returns a `LoadPlan`.
- `memory` packs one tensor-parallel (TP) rank's shard of it into pages, and copies them into the
  arena, which also holds the KV cache. `directory` defines the table that records where they are.
- `batch.LoraBatch` runs the `kernels` that apply each row's adapter during a forward pass.

A "factor" is LoRA's A or B matrix, and a "pair" is both. An "affine" update is an elementwise scale
and shift of a module's output, which covers DoRA, biases and replaced norm weights.
"""
