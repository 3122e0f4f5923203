"""What a model's config, or `--quantization`, says about quantized weights.

A checkpoint's tensors decide how each module is read. The config supplies what they cannot show,
such as a block's size. It also lets a model be refused, and its size be known, before a download.
"""

import fnmatch
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from worker.kernels.quantized import WHOLE_ROW, Encoding
from worker.models.scheme import Scheme

Fields = dict[str, Any]
# A regular expression for the start of a module's name, and the scheme of such modules.
SchemeRule = tuple[str, Scheme | None]

NF4_BLOCK = 64
NF4 = Scheme(Encoding.TABLE4, NF4_BLOCK, torch.float32)
FP8 = Scheme(Encoding.FP8, scale_dtype=torch.float32)
INTEGERS, FLOATS = {4: Encoding.INT4, 8: Encoding.INT8}, {4: Encoding.FP4, 8: Encoding.FP8}
HEAD = "lm_head"
KEEP_HEAD = HEAD, None
# transformers 5 holds experts as stacked parameters, which bitsandbytes does not convert.
KEEP_EXPERTS = r".*\.experts\.", None
CT_FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized",
)  # fmt: skip


@dataclass(frozen=True)
class Quantization:
    method: str  # the config's `quant_method`, or a method of `--quantization`
    rules: tuple[SchemeRule, ...]  # the first that matches a module applies
    blocks: frozenset[tuple[int, int]] = frozenset()  # rows and columns that may share a scale
    # GPTQ v1 stores zero points minus 1. gptqmodel subtracts from all of a word's fields at once,
    # so that a zero point of 0 borrows from the next field.
    zeros_minus_one: Literal["no", "by field", "by word"] = "no"
    flags: tuple[str, ...] = ()  # the values of `--quantization` that name it, besides `method`
    double_quant: bool = False  # at load, whether NF4's scales are quantized too
    # Set only for quantization at load: the type to which weights are rounded first.
    source_dtype: torch.dtype | None = None

    def expected(self, module: str, inputs: int) -> Scheme | None:
        # The rules may use a multimodal class's names, or an older class's.
        prefixes = "model.", "model.language_model.", "language_model.model.", "backbone."
        names = [prefix + module.removeprefix("model.") for prefix in prefixes]
        names = names if module.startswith("model.") else [module, f"language_model.{module}"]
        found = next((own for rule, own in self._compiled if any(map(rule.match, names))), None)
        # NF4's blocks run on from one row to the next.
        return replace(NF4, group_size=math.gcd(NF4_BLOCK, inputs)) if found == NF4 else found

    @cached_property
    def _compiled(self) -> list[tuple[re.Pattern[str], Scheme | None]]:
        """A config may list more modules than `re` caches patterns."""
        return [(re.compile(pattern), scheme) for pattern, scheme in self.rules]


def parse(fields: Any, transformers_version: str | None = None) -> Quantization:
    """Read a `quantization_config`. Raises `ValueError` if it is unsupported or malformed."""
    try:
        # Early files of ModelOpt and of bitsandbytes have no `quant_method`.
        implied = "bitsandbytes" if "load_in_4bit" in fields else fields.get("quant_library")
        method = _one_of({"quant_method": implied} | fields, "quant_method", *_METHODS)
        quantization = _METHODS[method](fields | {"transformers_version": transformers_version})
        quantization.expected("", 1)  # so that a bad pattern is found now
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"the model's quantization_config is malformed: {error!r}") from error
    return quantization


def choose(flag: str | None, own: Quantization | None, dtype: torch.dtype) -> Quantization | None:
    """The quantization under `--quantization flag`, for a checkpoint whose own is `own`.

    Weights that are quantized at load are first rounded to `dtype`.
    """
    if own and not own.source_dtype:
        if flag not in (None, own.method, *own.flags):
            raise ValueError(
                f"--quantization is {flag}, but the checkpoint is already quantized by "
                f"{own.method}; leave the flag out"
            )
        return own
    if flag == "fp8":
        return Quantization("fp8", (KEEP_HEAD, ("", FP8)), source_dtype=dtype)
    if flag in ("nf4", "nf4-double", "bitsandbytes"):
        rules = KEEP_HEAD, KEEP_EXPERTS, ("", NF4)
        return Quantization("nf4", rules, double_quant=flag != "nf4", source_dtype=dtype)
    if flag:
        raise ValueError(
            f"--quantization is {flag}, but the checkpoint is not quantized; only nf4, nf4-double "
            "and fp8 can be applied at load"
        )
    return None


def _fp8(fields: Fields) -> Quantization:
    _absent(fields, "weight_scale_semantics")  # gptqmodel's FP8, whose scales divide
    _one_of({"fmt": "e4m3"} | fields, "fmt", "e4m3")
    rows, cols = fields.get("weight_block_size", (128, 128)) or (WHOLE_ROW, WHOLE_ROW)
    skipped = _skipped(fields.get("modules_to_not_convert") or fields.get("ignored_layers"))
    rules = KEEP_HEAD, *skipped, ("", replace(FP8, group_size=_size(cols)))
    return Quantization("fp8", rules, frozenset([(_size(rows), _size(cols))]))


def _compressed_tensors(fields: Fields) -> Quantization:
    def pattern(target: str) -> str:
        if target.startswith("re:"):
            return target.removeprefix("re:")
        return "" if target == "Linear" else f"{re.escape(target)}$"

    _absent(fields, "transform_config")
    if (fields.get("sparsity_config") or {}).get("format") != "dense":  # that is only a statistic
        _absent(fields, "sparsity_config")
    targeted: list[SchemeRule] = []
    blocks = set()
    for group in (fields.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _one_of({"format": group.get("format") or fields.get("format")}, "format", *CT_FORMATS)
        encodings = FLOATS if _one_of(weights, "type", "int", "float") == "float" else INTEGERS
        rows, cols = weights.get("block_structure") or (1, weights.get("group_size"))
        blocks.add((_size(rows), _size(cols)))
        scheme = Scheme(encodings[_one_of(weights, "num_bits", 4, 8)], _size(cols))
        scheme = replace(scheme, has_zeros=weights.get("symmetric") is False)
        targeted += [(pattern(target), scheme) for target in group["targets"]]
    ignored = [(pattern(target), None) for target in fields.get("ignore") or ()]
    by_name_first = sorted(targeted, key=lambda rule: not rule[0])
    return Quantization("compressed-tensors", (*ignored, *by_name_first), frozenset(blocks))


def _modelopt(fields: Fields) -> Quantization:
    _absent(fields, "pre_quant_scale")
    is_fp8 = _one_of(fields, "quant_algo", "FP8", "NVFP4") == "FP8"
    excluded = fields.get("exclude_modules") or fields.get("ignore") or [HEAD]
    rules = [(fnmatch.translate(name), None) for name in excluded]
    scheme = FP8 if is_fp8 else Scheme(Encoding.FP4, 16)
    return Quantization("modelopt", (*rules, ("", scheme)), frozenset([(1, scheme.group_size)]))


def _gptq(fields: Fields) -> Quantization:
    def scheme(own: Fields) -> Scheme:
        encoding, size = INTEGERS[_one_of(own, "bits", 4, 8)], _size(own.get("group_size"))
        return Scheme(encoding, size, has_zeros=True, act_order=bool(own.get("desc_act")))

    _absent(fields, "is_marlin_format", "rotation", "adapter")
    layout = {"pack_dtype": "int32", "checkpoint_format": fields.get("format") or "gptq"} | fields
    _one_of(layout, "pack_dtype", "int32")
    is_v1 = _one_of(layout, "checkpoint_format", "gptq", "gptq_v2") == "gptq"
    rules: list[SchemeRule] = [] if fields.get("lm_head") else [KEEP_HEAD]
    for key, own in (fields.get("dynamic") or {}).items():
        is_skipped = key.startswith("-:")
        rules.append((re.sub("^[-+]:", "", key), None if is_skipped else scheme(fields | own)))
    rules.append(("", scheme(fields)))
    blocks = frozenset((1, own.group_size) for _, own in rules if own)
    is_by_word = "gptqmodel" in str((fields.get("meta") or {}).get("quantizer"))
    minus_one: Any = "no" if not is_v1 else "by word" if is_by_word else "by field"
    return Quantization("gptq", tuple(rules), blocks, zeros_minus_one=minus_one)


def _awq(fields: Fields) -> Quantization:
    _one_of({"version": fields.get("version") or fields.get("format") or "gemm"}, "version", "gemm")
    _one_of({"bits": fields.get("w_bit", 4)} | fields, "bits", 4)
    size = _size(fields.get("group_size") or fields.get("q_group_size") or 128)
    scheme = Scheme(Encoding.INT4, size, has_zeros=True)
    rules = KEEP_HEAD, *_skipped(fields.get("modules_to_not_convert")), ("", scheme)
    return Quantization("awq", rules, frozenset([(1, size)]))


def _bitsandbytes(fields: Fields) -> Quantization:
    if not fields.get("load_in_4bit"):
        raise ValueError("bitsandbytes' 8-bit format (load_in_8bit) is not supported")
    skipped = _skipped(fields.get("llm_int8_skip_modules") or [HEAD])
    if not str(fields["transformers_version"]).startswith("4."):
        skipped.append(KEEP_EXPERTS)
    nf4 = "nf4-double" if fields.get("bnb_4bit_use_double_quant") else "nf4"
    flags = (nf4,) if fields.get("bnb_4bit_quant_type") == "nf4" else ()
    return Quantization("bitsandbytes", (*skipped, ("", NF4)), flags=flags)


def _mxfp4(_: Fields) -> Quantization:
    """gpt-oss's, which covers only the experts."""
    rules = (KEEP_EXPERTS[0], Scheme(Encoding.FP4, 32)), ("", None)
    return Quantization("mxfp4", rules, frozenset([(1, 32)]))


_METHODS: dict[str, Callable[[Fields], Quantization]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _skipped(names: list[str] | None) -> list[SchemeRule]:
    """Each name leaves unquantized the modules that have it as whole parts of their path."""
    return [(rf"(.*\.)?{re.escape(name)}(\.|$)", None) for name in names or ()]


def _size(size: int | None) -> int:
    return size if size and size > 0 else WHOLE_ROW


def _one_of(fields: Fields, name: str, *supported: Any) -> Any:
    value = fields.get(name)
    for own in supported:
        if str(own).lower() == str(value).lower():
            return own
    raise ValueError(
        f"the model's quantization has {name} {value!r}, and only "
        f"{', '.join(map(str, supported))} can be served"
    )


def _absent(fields: Fields, *names: str) -> None:
    for name in filter(fields.get, names):
        raise ValueError(f"the model's quantization has a {name}, which is not supported")
