"""Writes quantized test checkpoints, and what they decode to, with each format's own library.

    python tests/engine/quantizers.py SOURCE_DIR OUT_DIR [case ...]

It runs in an environment of its own (quantizers.txt). SOURCE_DIR holds the float32 checkpoints
`dense`, `moe` and `odd`. Each case gets `quantized/`, as the library saves it, and `dequantized/`,
a float32 checkpoint that the library decodes from those files without rounding to 16 bits.

Each writer imports its library itself, because the imports are slow and some patch transformers.
A writer returns its decoder, which takes a module's name and its stored tensors.
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would ask the hub for a kernel
os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"  # gptqmodel would compile a C++ packer
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # its default for two cores is too few for its loader
os.environ["OMP_NUM_THREADS"] = "1"  # tiny matrices gain nothing from threads
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # gptqmodel would compile its dequantizer

import contextlib
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import Mock

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
)

BLOCK = 128


def load(source, dtype=torch.bfloat16, **options):
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)


def read(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def calibration(model_config):
    return torch.randint(2, model_config.vocab_size, (1, 48))


def split_experts(model):
    """compressed-tensors quantizes only Linear modules, and transformers stacks the experts."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

    for layer in model.model.layers:
        if stacked := getattr(layer.mlp, "experts", None):
            layer.mlp.experts = torch.nn.ModuleList()
            for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
                expert = Qwen3MoeMLP(model.config, down.shape[1])
                expert.gate_proj.weight.data, expert.up_proj.weight.data = gate_up.chunk(2)
                expert.down_proj.weight.data = down
                layer.mlp.experts.append(expert)


def calibrate_ct(module):
    """Sets min-max scales. compressed-tensors leaves calibration to llm-compressor."""
    from compressed_tensors.quantization import utils

    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
    if args.block_structure:
        weight = utils.maybe_pad_tensor_for_block_quant(weight, tuple(args.block_structure))
    tiles = weight.reshape(rows, -1, columns, weight.shape[1] // columns)
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = utils.generate_gparam(low.min(), high.max())
        module.weight_global_scale.copy_(overall)
    scale, zero = utils.calculate_qparams(low, high, args, overall)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))


def ct(source, folder, schemes, ignore=(), group_size=None, strategy=None, kv_cache=None):
    from compressed_tensors import BaseCompressor, ModelCompressor, quantization
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    groups = {}
    for i, (target, preset) in enumerate(schemes.items()):
        scheme = groups[f"group_{i}"] = quantization.preset_name_to_scheme(preset, [target])
        if group_size or strategy:
            changes = {"group_size": group_size, "strategy": strategy or "group"}
            scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    model = load(source)
    split_experts(model)
    config = quantization.QuantizationConfig(
        config_groups=groups, ignore=["lm_head", *ignore], kv_cache_scheme=kv_cache
    )
    quantization.apply_quantization_config(model, config)
    with torch.no_grad():
        for module in model.modules():
            if hasattr(module, "weight_scale"):
                calibrate_ct(module)
        for name, parameter in model.named_parameters():
            if name.endswith((".input_scale", ".input_global_scale", ".k_scale", ".v_scale")):
                parameter.uniform_(0.02, 0.05)  # arbitrary, because readers ignore these scales
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    def decode(name, stored):
        scheme = model.get_submodule(name).quantization_scheme
        scale = stored["weight_scale"]
        scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
        if "fp4" not in scheme.format:
            codec = BaseCompressor.get_value_from_registry(scheme.format.value)
            return codec.decompress(stored | {"weight_scale": scale}, scheme)["weight"]
        # The FP4 compressors' `decompress` always rounds to bfloat16, so its steps are called here.
        rows, pairs = stored["weight_packed"].shape
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, torch.float32)
        overall = stored.get("weight_global_scale")
        return quantization.dequantize(codes, scale, args=scheme.weights, global_scale=overall)

    return decode


def bnb(source, folder, **options):
    from bitsandbytes.functional import QuantState, dequantize_4bit

    config = BitsAndBytesConfig(**options)
    load(source, torch.float32, quantization_config=config, device_map="cpu").save_pretrained(
        folder
    )

    def decode(name, stored):
        state = {key: tensor for key, tensor in stored.items() if key.startswith("weight.")}
        return dequantize_4bit(stored["weight"], QuantState.from_dict(state, "cpu"))

    return decode if config.load_in_4bit else None


def fp8(source, folder, block=None):
    """Calls transformers' conversion step directly, because its loader quantizes only on a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize, _dequantize_fp8_weight

    config = AutoConfig.from_pretrained(source, dtype=torch.bfloat16)
    config.quantization_config = FineGrainedFP8Config(
        activation_scheme="dynamic" if block else "static", weight_block_size=block
    )
    tensors = {name: tensor.bfloat16() for name, tensor in read(source).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows = len(tensors[name])
        # Fp8Quantize skips a weight whose last block is short. Rows of zeros change no scale.
        padded = torch.nn.functional.pad(tensors[name], (0, 0, 0, -rows % BLOCK))
        tensors |= Fp8Quantize(config).convert({name: padded})
        tensors[name] = tensors[name][:rows].clone()
        if not block:  # FP8Linear holds both scales as scalars, but Fp8Quantize gives [1, 1]
            tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].squeeze()
            tensors[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.03)
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return lambda name, stored: _dequantize_fp8_weight(
        stored["weight"], stored["weight_scale_inv"], block, torch.float32
    )


def modelopt(source, folder, recipe):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = load(source)
    quantization.quantize(
        model, getattr(quantization, recipe), lambda model: model(calibration(model.config))
    )
    export_hf_checkpoint(model, export_dir=folder)

    def decode(name, stored):
        codes, scale = stored["weight"], stored["weight_scale"]
        if "weight_scale_2" not in stored:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        return NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes).dequantize(
            scale=scale, double_scale=stored["weight_scale_2"], block_sizes={-1: 16}
        )

    return decode


def run_gptqmodel(source, folder, config, backend):
    from gptqmodel import GPTQModel

    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    rows = [{"input_ids": ids, "attention_mask": ids > 0} for ids in calibration(model.config)]
    model.quantize(rows, backend=backend)
    model.save(str(folder))


def gptq(source, folder, **options):
    from gptqmodel.nn_modules.qlinear import BaseQuantLinear
    from gptqmodel.quantization.config import GPTQConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module
    from gptqmodel.utils.model_dequant import convert_gptq_file

    # Strong damping keeps the weights near the source, although there are few calibration tokens.
    config = GPTQConfig(device="cpu", offload_to_disk=False, damp_percent=0.99, **options)
    run_gptqmodel(source, folder, config, "gptq_torch")
    saved = json.loads((folder / "quantize_config.json").read_text())

    def decode(name, stored):
        fields = saved | {"bits": config.dynamic_get(name, "bits", config.bits)}
        if fields["checkpoint_format"] == "gptq":
            # The loader's conversion undoes the writer's. The converter's own does not for a 0.
            module = Mock(BaseQuantLinear, qzeros=stored["qzeros"].clone(), qzero_format=Mock())
            convert_gptq_v1_to_v2_format_module(module, fields["bits"], torch.int32)
            fields |= dict.fromkeys(["checkpoint_format", "format"], "gptq_v2")
            stored = stored | {"qzeros": module.qzeros}
        if config.desc_act:
            assert stored["g_idx"].diff().min() < 0, f"{name} has its groups in order"
        file = Path("module.safetensors")  # one file per module, as the converter ignores `dynamic`
        save_file({f"{name}.{key}": tensor for key, tensor in stored.items()}, file)
        return convert_gptq_file(file, torch.float32, fields, "cpu")[f"{name}.weight"]

    return decode


def awq(source, folder, group_size):
    """Decodes as the kernel does, because `convert_awq_file` leaves the outputs in packed order."""
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.quantization.config import AWQConfig

    config = AWQConfig(device="cpu", offload_to_disk=False, group_size=group_size, sym=False)
    run_gptqmodel(source, folder, config, "awq_torch")
    return lambda name, stored: (
        dequantize_gemm(
            stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, group_size
        ).T
    )


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
DOUBLE = NF4 | {"bnb_4bit_use_double_quant": True}
DESC_ACT = {"group_size": 32, "desc_act": True}
MIXED = {"re:.*[qo]_proj": "W4A16", "re:.*v_proj": "FP8_DYNAMIC", r"re:.*mlp\..*_proj": "NVFP4"}
DYNAMIC = {
    r"-:.*\.0\.self_attn\.k_proj": {},
    r"+:.*\.v_proj": {"bits": 8, "group_size": 64},
    r"+:.*\.1\.mlp\.(up|down)_proj": {"bits": 8, "group_size": 32},
}
CASES = {
    "ct-w4a16": (ct, {"schemes": {"Linear": "W4A16"}}),
    "ct-w4a16-asym": (ct, {"schemes": {"Linear": "W4A16_ASYM"}, "group_size": 32}),
    "ct-w8a16": (ct, {"schemes": {"Linear": "W8A16"}, "strategy": "channel"}),
    "ct-w8a8": (ct, {"schemes": {"Linear": "W8A8"}}),
    "ct-fp8-channel": (ct, {"schemes": {"Linear": "FP8_DYNAMIC"}}),
    "ct-fp8-tensor": (ct, {"schemes": {"Linear": "FP8"}, "kv_cache": {"type": "float"}}),
    "ct-fp8-block": (ct, {"schemes": {"Linear": "FP8_BLOCK"}}),
    "ct-nvfp4": (ct, {"schemes": {"Linear": "NVFP4"}}),
    "ct-mxfp4": (ct, {"schemes": {"Linear": "MXFP4"}}),
    "ct-mixed": (ct, {"schemes": MIXED, "ignore": ["re:.*k_proj"]}),
    "ct-w4a16-moe": (ct, {"schemes": {"Linear": "W4A16"}}),
    "ct-mixed-moe": (ct, {"schemes": MIXED, "ignore": ["re:.*k_proj", r"re:.*experts\.2\."]}),
    "ct-fp8-block-odd": (ct, {"schemes": {"Linear": "FP8_BLOCK"}}),
    "bnb-nf4": (bnb, NF4),
    "bnb-nf4-odd": (bnb, NF4),
    "bnb-nf4-double-odd": (bnb, DOUBLE),
    "bnb-nf4-double": (bnb, DOUBLE),
    "bnb-nf4-head": (
        bnb,
        NF4 | {"llm_int8_skip_modules": ["k_proj"], "bnb_4bit_quant_storage": "bfloat16"},
    ),
    "bnb-fp4": (bnb, {"load_in_4bit": True}),
    "bnb-int8": (bnb, {"load_in_8bit": True}),
    "bnb-nf4-double-moe": (bnb, DOUBLE),
    "fp8-block": (fp8, {"block": (BLOCK, BLOCK)}),
    "fp8-tensor": (fp8, {}),
    "fp8-block-moe": (fp8, {"block": (BLOCK, BLOCK)}),
    "modelopt-fp8": (modelopt, {"recipe": "FP8_DEFAULT_CFG"}),
    "modelopt-nvfp4": (modelopt, {"recipe": "NVFP4_DEFAULT_CFG"}),
    "gptq-4": (gptq, {}),
    "gptq-4-v2": (gptq, {"format": "gptq_v2", "sym": False, "group_size": 32}),
    "gptq-4-asym": (gptq, {"sym": False}),
    "gptq-8": (gptq, {"bits": 8}),
    "gptq-4-desc-act": (gptq, DESC_ACT),
    "gptq-4-channel": (gptq, {"group_size": -1, "act_group_aware": False}),
    "gptq-dynamic": (gptq, {"dynamic": DYNAMIC}),
    "gptq-4-desc-act-moe": (gptq, DESC_ACT),
    "awq": (awq, {"group_size": 128}),
    "awq-moe": (awq, {"group_size": 64}),
}


def write_dequantized(source, quantized, folder, decode, tolerance):
    stored, tensors = read(quantized), {}
    for name, original in read(source).items():
        tensor = stored.get(name)
        if tensor is not None and tensor.shape == original.shape and tensor.element_size() > 1:
            tensors[name] = tensor.float()
            continue
        module = name.removesuffix("weight")
        parts = {key.removeprefix(module): stored[key] for key in stored if key.startswith(module)}
        weight = tensors[name] = decode(module.removesuffix("."), parts).contiguous()
        assert (weight.dtype, weight.shape) == (torch.float32, original.shape), name
        error = (weight - original).norm() / original.norm()
        assert 0 < error < tolerance, f"{name} is {error:.0%} from the source"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_case(case, sources, out):
    source = sources / (case[-3:] if case.endswith(("-moe", "-odd")) else "dense")
    quantized, dequantized = out / case / "quantized", out / case / "dequantized"
    shutil.rmtree(out / case, ignore_errors=True)
    torch.manual_seed(0)
    write, options = CASES[case]
    if decode := write(source, quantized, **options):
        # Four bits cost about 0.12, and a zero point that is off by one 0.3. AWQ also rescales.
        write_dequantized(source, quantized, dequantized, decode, 0.6 if write is awq else 0.2)
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        if not (quantized / file).exists():
            shutil.copy(source / file, quantized)


def main(sources, out, *cases):
    sources, out = Path(sources).resolve(), Path(out).resolve()
    # gptqmodel's cases come last in the table, because it patches transformers for the process.
    # It also writes logs into the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for case in sorted(cases or CASES, key=list(CASES).index):
            start = time.monotonic()
            write_case(case, sources, out)
            print(f"{case}: {time.monotonic() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
