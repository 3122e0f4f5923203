"""A baseline for the comparison: llama.cpp's server, on the same model and adapters in float16."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from deploy.bench.endpoint import Endpoint
from deploy.bench.server import running
from deploy.bench.traffic import Traffic
from deploy.bench.workload import ADAPTERS
from lora.checkpoint.folder import WEIGHTS
from worker.models.files import locate

SLOT_TOKENS = 256  # context length of each of llama-server's parallel slots


@contextmanager
def llama_server(
    program: str, model: str, adapters: Path, in_4_bits: bool = False
) -> Iterator[Endpoint]:
    """Convert the model and the adapters in the folder `adapters` to GGUF, and start `program`.

    With `in_4_bits`, the layers' matrices are quantized to Q4_0.
    """
    config = AutoConfig.from_pretrained(model)
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("only a model of SmolLM2's layout can be converted for llama-server")
    files = [adapters / f"{name}.gguf" for name in ADAPTERS]
    for name, file in zip(ADAPTERS, files, strict=True):
        _write_adapter(adapters / name, config, file)
    _write_model(model, config, base := adapters / "base.gguf", in_4_bits)
    slots, cores = Traffic.concurrency, len(os.sched_getaffinity(0))
    flags = f"--parallel {slots} --ctx-size {slots * SLOT_TOKENS} --threads {cores} --cache-ram 0"
    command = [program, "--model", str(base), "--lora", ",".join(map(str, files))]
    with running([*command, *flags.split(), "--offline", "--verbosity", "1"]) as server:
        yield replace(server.endpoint, choose=_choose)


def _choose(name: str) -> dict[str, Any]:
    """The body fields that select an adapter, or the base model for any other name.

    llama-server gives a scale of 0 to every adapter that the `lora` list leaves out.
    """
    index, scale = (ADAPTERS.index(name), 1) if name in ADAPTERS else (0, 0)
    return {"lora": [{"id": index, "scale": scale}]}


def _write_model(model: str, config: Any, path: Path, in_4_bits: bool) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    # Prompts are sent as token ids, so this tokenizer only has to decode.
    bpe = json.loads((locate(model) / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["merges"]])
    writer.add_eos_token_id(config.eos_token_id)
    files = locate(model).glob("*.safetensors")
    tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
    _write(writer, config, tensors, in_4_bits)


def _write_adapter(folder: Path, config: Any, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # llama.cpp reads an alpha of 0 as a scale of 1, which is what these adapters have.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)
    _write(writer, config, load_file(folder / WEIGHTS))


def _write(
    writer: gguf.GGUFWriter, config: Any, tensors: dict[str, Tensor], in_4_bits: bool = False
) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in tensors.items():
        stem = key.removeprefix("base_model.model.").removesuffix(".weight")
        module, _, factor = stem.partition(".lora_")
        if module.endswith(("q_proj", "k_proj")) and factor != "A":
            # llama.cpp's RoPE rotates adjacent pairs of features, while transformers pairs the two
            # halves of a head, so reorder the output rows.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        name = f"{names.get_name(module)}.weight" + f".lora_{factor.lower()}" * bool(factor)
        if in_4_bits and module.endswith("_proj"):
            kind = gguf.GGMLQuantizationType.Q4_0
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(
                name, (tensor.half() if tensor.dim() == 2 else tensor.float()).numpy()
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
