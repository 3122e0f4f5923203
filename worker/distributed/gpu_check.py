"""Checks that this machine can run Triton kernels on a GPU, and names the remedy if it cannot.

As a script, it checks the first N cards, and prints the least free and total bytes among them.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

MIN_CAPABILITY = 8, 0  # older cards have no bfloat16, and Triton uses none of their tensor cores
MIN_DRIVERS = {"12": 525, "13": 580}  # by the major version of the CUDA that torch was built with
INSTALL_ROOT = Path(__file__).parents[2]


def check_gpu(index: int) -> None:
    """Make a card the current device, and launch a kernel on it. Raises `ValueError`."""
    _start_cuda(index)
    name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    if capability < MIN_CAPABILITY:
        raise ValueError(
            f"the {name} has compute capability {capability[0]}.{capability[1]}, and Polyrank "
            "needs 8.0; use an A100, A10, L4, RTX 30 series or later card, or give --device cpu"
        )
    try:
        x = torch.ones(1, 32, device="cuda") * 20
    except RuntimeError as error:
        remedy = "if the card is newer than this build of torch, install a newer build"
        raise ValueError(f"torch cannot use the {name} ({_cause(error)}); {remedy}") from error
    try:
        from worker.kernels import Activation, gpu

        result = gpu.gate(x, Activation.SILU).cpu()
    except Exception as error:  # Triton fails in many ways, as its compilers and loaders do
        raise ValueError(f"Triton cannot run a kernel ({_cause(error)}); {_remedy()}") from error
    if not torch.allclose(result, torch.tensor(400.0)):
        raise ValueError(f"a Triton kernel gave a wrong result on the {name}; {_remedy()}")


def check_gpus_apart(count: int) -> tuple[int, int]:
    """Check the first `count` cards in a child process, so that this one keeps no CUDA context.

    Returns the least free bytes and the least total bytes among them. Raises `ValueError`.
    """
    command = [sys.executable, "-m", __name__, str(count)]
    done = subprocess.run(command, cwd=INSTALL_ROOT, capture_output=True, text=True)
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        raise ValueError(lines[-1] if lines else f"the GPU check died with {done.returncode}")
    free, total = json.loads(done.stdout.splitlines()[-1])
    return free, total


def _start_cuda(index: int) -> None:
    if torch.version.cuda is None:
        raise ValueError(
            f"torch {torch.__version__} was built without CUDA; install its CUDA build, or give "
            "--device cpu"
        )
    try:
        torch.cuda.init()
        torch.cuda.set_device(index)
    except (RuntimeError, AssertionError) as error:
        driver = MIN_DRIVERS.get(torch.version.cuda.partition(".")[0])
        needed = f"NVIDIA's driver {driver} or later" if driver else "a driver for that version"
        raise ValueError(
            f"CUDA did not start on GPU {index} ({_cause(error)}). This torch uses CUDA "
            f"{torch.version.cuda}, which needs {needed}; update the driver, or install a torch "
            "for the CUDA version that `nvidia-smi` shows. A container needs `--gpus all`"
        ) from error


def _remedy() -> str:
    """Triton builds a small C extension at run time."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "it needs a C compiler, so install gcc or set CC"
    # Debian's default scheme has another include folder than the one that Triton passes.
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        return "it needs Python.h, so install Python's headers, such as the package python3-dev"
    return "install the Triton that this torch requires, and check that its cache is writable"


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


if __name__ == "__main__":
    sizes = []
    for card in range(int(sys.argv[1])):
        try:
            check_gpu(card)
        except ValueError as problem:
            sys.exit(str(problem))
        sizes.append(torch.cuda.mem_get_info())
    print(json.dumps([min(column) for column in zip(*sizes, strict=True)]))
