"""How each multimodal family puts an image into its prompt and its decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
import transformers

from lora.layout import TowerShapes

Grid = tuple[int, int]  # the rows and columns of an image's tokens
Text = tuple[str | int, ...]  # pieces of text, and token ids

GEMMA4_MOST_TOKENS = 1120  # the largest `max_soft_tokens` that its processor takes


@dataclass(frozen=True, eq=False)
class VisionSpec:
    """A chat template writes `marker` for an image. That becomes `opening`, the rows, `closing`."""

    config: Any  # transformers' config of the whole model
    image_token: int  # the tower's outputs replace this token's embeddings
    marker: int
    grid: Callable[[Any], Grid]  # from the image processor's output
    inputs: tuple[str, ...] = ("pixel_values",)  # the part of that output which the tower takes
    processor_options: Mapping[str, Any] = field(default_factory=dict)  # these cannot be changed
    opening: Text = ()
    row_break: Text = ()  # between two rows
    closing: Text = ()
    # M-RoPE: for each frequency, whether it follows the position (0), row (1) or column (2).
    rope_axes: tuple[int, ...] = ()
    deepstack: int = 0  # each of so many first layers adds more of the tower's features
    # The layers in which an image's tokens also attend to its later ones, and their most tokens.
    bidirectional: Literal["none", "sliding", "all"] = "none"
    bidirectional_tokens: int = 0

    def empty_tower(self) -> Any:
        """transformers' model without its decoder and its audio parts, on the meta device."""
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(self.config)
        for name in "language_model", "audio_tower", "embed_audio":
            setattr(model, name, None)
        return model.eval()

    @cached_property
    def tower_shapes(self) -> TowerShapes:
        tower, layers = self.empty_tower(), (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)
        return TowerShapes(
            {name: tuple(tensor.shape) for name, tensor in tower.state_dict().items()},
            tuple(name for name, module in tower.named_modules() if isinstance(module, layers)),
        )


def qwen2_5_vl(config: Any) -> VisionSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
    axes = [index % 3 for index, size in enumerate(sections) for _ in range(size)]
    if len(axes) != (count := _frequency_count(config.text_config)):
        raise ValueError(f"the model's mrope_section does not add up to {count}")
    return _qwen(config, axes)


def qwen3_5(config: Any, default_sections: tuple[int, int, int] = (11, 11, 10)) -> VisionSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", default_sections)
    frequencies = range(_frequency_count(config.text_config))
    return _qwen(config, [j % 3 if j < 3 * sections[j % 3] else 0 for j in frequencies])


def qwen3_vl(config: Any) -> VisionSpec:
    vision = config.vision_config
    deepstack = sum(index < vision.depth for index in vision.deepstack_visual_indexes)
    return replace(qwen3_5(config, (24, 20, 20)), deepstack=deepstack)


def _qwen(config: Any, rope_axes: list[int]) -> VisionSpec:
    return VisionSpec(
        config,
        image_token=config.image_token_id,
        marker=config.image_token_id,
        grid=lambda made: _pair(
            made["image_grid_thw"][0][1:], config.vision_config.spatial_merge_size
        ),
        inputs=("pixel_values", "image_grid_thw"),
        rope_axes=tuple(rope_axes),
    )


def _frequency_count(text: Any) -> int:
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return int(head_dim * text.rope_parameters.get("partial_rotary_factor", 1)) // 2


def gemma3(config: Any) -> VisionSpec:
    return VisionSpec(
        config,
        image_token=config.image_token_index,
        marker=config.boi_token_index,
        grid=lambda _: (1, config.mm_tokens_per_image),
        processor_options={"do_pan_and_scan": False},
        opening=("\n\n", config.boi_token_index),
        closing=(config.eoi_token_index, "\n\n"),
        bidirectional="all",
        bidirectional_tokens=config.mm_tokens_per_image,
    )


def gemma4(config: Any) -> VisionSpec | None:
    if config.vision_config is None:
        return None
    is_bidirectional = config.text_config.use_bidirectional_attention == "vision"
    return VisionSpec(
        config,
        image_token=config.image_token_id,
        marker=config.image_token_id,
        grid=lambda made: (1, int(made["num_soft_tokens_per_image"][0])),
        inputs=("pixel_values", "image_position_ids"),
        opening=(config.boi_token_id,),
        closing=(config.eoi_token_id,),
        bidirectional="sliding" if is_bidirectional else "none",
        bidirectional_tokens=GEMMA4_MOST_TOKENS * is_bidirectional,
    )


def mistral3(config: Any) -> VisionSpec:
    size = config.vision_config.patch_size * config.spatial_merge_size
    return VisionSpec(
        config,
        image_token=config.image_token_index,
        marker=config.image_token_index,
        grid=lambda made: _pair(made["image_sizes"][0], size),
        inputs=("pixel_values", "image_sizes"),
        processor_options={"patch_size": size},
        row_break=("[IMG_BREAK]",),
        closing=("[IMG_END]",),
    )


def _pair(sizes: Any, unit: int) -> Grid:
    return int(sizes[0]) // unit, int(sizes[1]) // unit


TOWERS: dict[str, Callable[[Any], VisionSpec | None]] = {
    "gemma3": gemma3,
    "gemma4": gemma4,
    "mistral3": mistral3,
    "qwen2_5_vl": qwen2_5_vl,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl,
}
