"""Take the census of every family, or compile what it launches for a real card. Prints JSON.

This is a program of its own because the tests' process has Triton's interpreter switched on. Its
first argument is Python code that plants a fault, or is empty.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from benchmarks.census import QUANTIZED, VISION, rehearse
from benchmarks.real_models import MODELS as PUBLISHED
from worker.kernels.gpu import card
from worker.runner.memory import step_bytes

FAMILIES = "llama ministral mistral qwen2 qwen3 phi3 gemma3_text qwen3_moe qwen3_5_text"
MODELS = [*FAMILIES.split(), *QUANTIZED, *VISION]
MODELS += [name for name in PUBLISHED if not name.startswith("Gemma-3")]


def specialised(launch, target):
    """A launch's source and options, specialised on its arguments as a real launch's are."""
    kernel, backend = launch.kernel, make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, extra = bind(*launch.arguments, **launch.options)
    parsed, *signature = kernel._pack_args(backend, launch.options, bound, specialisation, extra)
    return ASTSource(kernel, *signature), parsed


def variants(launches):
    """Each compiled kernel that the launches need."""

    def features(value):
        if hasattr(value, "data_ptr"):
            return value.dtype, value.data_ptr() % 16
        return value

    target = GPUTarget("cuda", 90, 32)
    distinct = {
        (own.name, *map(features, own.arguments), *own.options.items()): own
        for own in launches
        if own.kernel
    }
    found = ((own.name, *specialised(own, target)) for own in distinct.values())
    return {(name, source.hash(), options.hash()) for name, source, options in found}


def census(*families):
    report = {}
    for family in families or MODELS:
        seen = rehearse(family)
        in_steps = variants(launch for step in seen.steps.values() for launch in step)
        dense = [p for p in seen.rank_plan.spec.lora_targets.projections if not p.stacked]
        report[family] = {
            "dense_sites": sum(not projection.absorbed for projection in dense),
            "absorbed_sites": sum(projection.absorbed for projection in dense),
            "steps": {
                name: [(own.name, own.grid, own.in_graph) for own in step]
                for name, step in seen.steps.items()
            },
            "compiled_late": sorted(name for name, *_ in in_steps - variants(seen.start_up)),
            "step_bytes": seen.step_bytes,
            "estimate": step_bytes(seen.rank_plan),
        }
    return report


def tiling(launch):
    """What decides a kernel's use of registers and shared memory. Its widths only set its loops."""
    named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.options
    return launch.name, *(
        (name, getattr(value, "dtype", value))
        for name, value in named.items()
        if name.startswith(("block", "num_", "encoding", "soft_cap"))
        or isinstance(value, bool) or not isinstance(value, int | float)
    )  # fmt: skip


def spilled_bytes(cubin):
    """A Triton kernel has no use for a stack but to spill registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compiled(architectures, dtype, pattern, *families):
    """Compile the kernels whose names match `pattern`, once for each tiling, by architecture."""

    @cache
    def launches(generation):
        with patch.object(card, "generation", return_value=generation):
            seen = [rehearse(family, dtype, steps={}).start_up for family in families or MODELS]
        distinct = {tiling(own): own for launches in seen for own in launches if own.kernel}
        return [own for own in distinct.values() if re.fullmatch(pattern, own.name)]

    # Kernels tell apart only the generations that `card` names, so the others count as Ampere.
    named, report = [own for own in vars(card).values() if isinstance(own, int)], {}
    for name in architectures.split(","):
        generation = int(name) // 10 if int(name) // 10 in named else card.AMPERE
        report[name] = compiled_for(GPUTarget("cuda", int(name), 32), launches(generation))
    return report


def compiled_for(target, launches):
    kernels = []
    for launch in launches:
        source, options = specialised(launch, target)
        result = triton.compile(source, target=target, options=options.__dict__)
        ptx = result.asm["ptx"]
        kernels.append({
            "name": launch.name,
            "tiling": str(tiling(launch)[1:]),
            "shared": result.metadata.shared,
            "spilled": spilled_bytes(result.asm["cubin"]),
            "tensor_cores": "mma" in ptx,
            "tcgen05": "tcgen05" in ptx,
            "wide_loads": "cp.async.cg" in ptx or "ld.global.v4" in ptx,
            "two_byte_loads": "ld.global.b16" in ptx,
        })  # fmt: skip
    return kernels


if __name__ == "__main__":
    planted, command, *arguments = sys.argv[1:]
    exec(planted)
    print(json.dumps({"census": census, "compiled": compiled}[command](*arguments)))
