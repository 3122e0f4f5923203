"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from worker.models.blocks import ClampedSwiGlu, ExpertsSpec, FeedForwardSpec, LayerSpec, Parameter
from worker.models.spec import ModelSpec
from worker.models.spec_builder import ATTENTION, SpecBuilder, split

# Unsloth trains each expert's projections, and the router, as linear layers with these names.
RENAMES = (r"\.(gate_up_proj|down_proj)s\.(\d+)\.", r".\2.\1."), (r"\.router\.linear\.", ".router.")


def gpt_oss(config: Any) -> ModelSpec:
    biased = *ATTENTION * config.attention_bias, "router", "gate_up_proj", "down_proj"
    builder, count = SpecBuilder(config, biased), config.num_local_experts
    hidden, ff = builder.hidden, split("features of an expert", config.intermediate_size)
    pairs = replace(ff, unit_width=2)  # each gate is followed by its value
    activation = ClampedSwiGlu(getattr(config, "swiglu_alpha", 1.702), config.swiglu_limit)

    def layer(name: str, window: int | None) -> LayerSpec:
        sinks = Parameter(f"{name}.self_attn.sinks", (replace(builder.q, unit_width=1),))
        gate_up = builder.stack(
            f"{name}.mlp.experts.gate_up_proj", count, hidden, gate_up_proj=pairs
        )
        down = builder.stack(f"{name}.mlp.experts.down_proj", count, ff, down_proj=hidden)
        experts = FeedForwardSpec(
            replace(gate_up, transposed=True), replace(down, transposed=True), activation
        )
        sparse = ExpertsSpec(builder.router(f"{name}.mlp.router", count), experts)
        return builder.layer(name, replace(builder.attention(name, window), sinks=sinks), sparse)

    return replace(builder.model(map(layer, builder.names, builder.windows)), renames=RENAMES)
