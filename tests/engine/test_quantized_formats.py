"""Checkpoints that each format's own library wrote, against what that library decodes them to."""

import os
import random
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lora.layout import Shard
from tests.engine.test_parity import ask_mix
from tests.engine.test_quantization import held_bytes, rewritten
from tests.harness import Local, engine_config, parallel
from tests.tiny import TOLERANCE, Zoo, save_model
from worker.models.families import read_spec
from worker.models.files import SINGLE
from worker.rank_plan import RankPlan
from worker.weights.checkpoint import CPU, Checkpoint, fingerprint

CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PYTHON = CACHES / "polyrank" / "quantizers" / "bin" / "python"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="needs the environment that .ci/run installs"),
]

CASES = """
    ct-w4a16 ct-w4a16-asym ct-w8a16 ct-w8a8 ct-fp8-channel ct-fp8-tensor ct-fp8-block ct-nvfp4
    ct-mxfp4 ct-mixed ct-w4a16-moe ct-mixed-moe ct-fp8-block-odd bnb-nf4 bnb-nf4-double bnb-nf4-head
    bnb-fp4 bnb-nf4-double-moe bnb-nf4-odd bnb-nf4-double-odd fp8-block fp8-tensor fp8-block-moe
    modelopt-fp8 modelopt-nvfp4 gptq-4 gptq-4-v2 gptq-4-asym gptq-8 gptq-4-desc-act gptq-4-channel
    gptq-dynamic gptq-4-desc-act-moe awq awq-moe
""".split()  # noqa: SIM905
# Two ranks cut the 384 inside a group of 128. No block size divides the odd widths.
WIDTHS = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "initializer_range": 0.08}
SOURCES = {
    "dense": ("qwen2", {}),
    "moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 384},
    ),
    "odd": ("llama", {"hidden_size": 168, "intermediate_size": 300}),
}
Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    def rounded(tensors):
        tensors[f"{Q}.weight"][3].abs_()  # a row whose zero point is 0, which GPTQ v1 cannot store
        return {key: tensor.bfloat16().float() for key, tensor in tensors.items()}

    root = tmp_path_factory.mktemp("quantized")
    for name, (kind, fields) in SOURCES.items():
        save_model(root / name, kind, max_shard_size="1GB", **WIDTHS | fields)
        rewritten(root / name, rounded)
    command = [PYTHON, Path(__file__).with_name("quantizers.py"), root, root]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return root


def opened(folder, **settings):
    spec = RankPlan(engine_config(folder, **settings)).spec
    return spec, Checkpoint.checked(str(folder), spec)


@pytest.mark.parametrize("case", CASES)
def test_any_slice_of_any_weight_is_the_librarys(written, case):
    (spec, checkpoint), draw = opened(written / case / "quantized"), random.Random(case)
    expected = load_file(written / case / "dequantized" / SINGLE)
    assert checkpoint.schemes.keys() == spec.schemes.keys() != set()
    for module in checkpoint.schemes:
        whole = expected[f"{module}.weight"]
        cuts = [[range(*sorted(draw.sample(range(n + 1), 2))) for n in whole.shape] for _ in "123"]
        one_word = (range(8, 16), range(whole.shape[1])), (range(len(whole)), range(8, 16))
        for rows, cols in *cuts, *one_word, (range(4, 5), range(9)), map(range, whole.shape):
            found = checkpoint.reader(module, tuple(whole.shape), CPU).load(rows, cols).dense()
            torch.testing.assert_close(found, whole[rows][:, cols], rtol=3e-7, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_lora_and_dora_in_one_batch_on_one_rank_and_on_two(written, case):
    adapters, names = Zoo(written / case), [None, "all-r3", "dora", "tables-dora"]
    local = Local(model := written / case / "quantized", max_num_batched_tokens=50)
    with parallel(model, 2, fully_sharded_loras=True, max_num_batched_tokens=50) as remote:
        for driver in local, remote:
            driver.reference = adapters.model("dequantized")
            driver.verify(*ask_mix(driver, adapters, "dequantized", names))


@pytest.mark.parametrize("case", ["gptq-4-desc-act", "ct-mixed-moe", "bnb-nf4-head"])
def test_on_four_ranks_with_the_default_sharding(written, case):
    adapters = Zoo(written / case)
    with parallel(written / case / "quantized", 4) as driver:
        driver.reference = adapters.model("dequantized")
        driver.verify(*ask_mix(driver, adapters, "dequantized", ["all-r3", "dora", "added-lora"]))


@pytest.mark.interpreted
@pytest.mark.parametrize("case", ["gptq-4-desc-act", "ct-mixed-moe"])
def test_through_the_triton_kernels(written, case):
    driver, adapters = Local(written / case / "quantized", kernels="gpu"), Zoo(written / case)
    driver.reference = adapters.model("dequantized")
    driver.verify(driver.ask(adapters.adapter("dequantized", "o"), [5, 6, 7], 1))


@pytest.mark.parametrize("case", CASES)
def test_the_config_alone_gives_the_packed_size(written, case):
    driver = Local(written / case / "quantized", dtype="float16")
    assert driver.rank_plan.layer_bytes == pytest.approx(held_bytes(driver), rel=0.1)


@pytest.mark.parametrize(
    "case", ["ct-w4a16", "ct-nvfp4", "ct-mxfp4", "gptq-4-v2", "awq", "bnb-nf4"]
)
def test_layers_in_4_bits_take_under_a_third(written, case):
    plain = Local(written / "dense", dtype="float16")
    assert held_bytes(Local(written / case / "quantized", dtype="float16")) < held_bytes(plain) / 3


@pytest.mark.parametrize("case", ["ct-w4a16", "gptq-4", "awq", "fp8-block", "bnb-nf4"])
def test_a_rank_reads_only_its_slice(written, case):
    def bytes_read(shard):
        (spec, checkpoint), sizes = opened(written / case / "quantized"), []
        read, projection = checkpoint._files.read, spec.layers[0].blocks[1].body.gate_up
        checkpoint._files.read = lambda *given: sizes.append((part := read(*given)).nbytes) or part
        for module in projection.modules:
            reader = checkpoint.reader(module.name, spec.matrices[module.name], CPU)
            reader.load(*module.rows(shard), projection.input.take(shard))
        return sum(sizes)

    assert bytes_read(Shard(1, 4)) < 0.3 * bytes_read(Shard())


@pytest.mark.parametrize("case", [case for case in CASES if "nf4" in case and "head" not in case])
def test_nf4_at_load_has_bitsandbytes_values(written, case):
    source = case.rpartition("-")[2] if case.endswith(("moe", "odd")) else "dense"
    flag = "nf4-double" if "double" in case else "nf4"
    spec, checkpoint = opened(written / source, quantization=flag)
    expected, blocks = load_file(written / case / "dequantized" / SINGLE), []
    for name, shape in spec.tensor_shapes.items():
        halves = range(shape[0] // 2), range(shape[0] // 2, shape[0])
        found = torch.cat([checkpoint.read(name, shape, rows) for rows in halves])
        errors = (found / expected[name] - 1).nan_to_num().abs().flatten()
        blocks += [float(block.max()) for block in errors.split(64)]
    # The library's CPU kernel misses the nearest level for a few scales of double quantization.
    wrong = sum(error > 1e-6 for error in blocks) / len(blocks)
    assert (wrong, max(blocks)) == (0, 0) if flag == "nf4" else wrong < 0.003 and max(blocks) < 0.02


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_qlora_adapter_needs_the_base_that_it_was_trained_on(written, ranks):
    adapters = Zoo(written / "bnb-nf4-odd")
    for flag in "nf4", None:
        with parallel(written / "odd", ranks, quantization=flag) as driver:
            driver.reference = adapters.model("dequantized")
            answers = driver.finish(*ask_mix(driver, adapters, "dequantized", ["all-r3", "dora"]))
        errors = [driver.errors(answer).max() for answer in answers]
        assert max(errors) < TOLERANCE if flag else min(errors) > 100 * TOLERANCE


def test_gptq_v1_from_another_writer_has_1_added_to_each_field(written, tmp_path):
    def minus_one(tensors):
        for key in [key for key in tensors if key.endswith("qzeros")]:
            fields = (((tensors[key] >> shift) - 1 & 15) << shift for shift in range(0, 32, 4))
            tensors[key] = sum(fields)
        return tensors

    shutil.copytree(written / "gptq-4-v2" / "quantized", tmp_path, dirs_exist_ok=True)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    _, checkpoint = opened(rewritten(tmp_path, minus_one, quantization_config=config))
    expected = load_file(written / "gptq-4-v2" / "dequantized" / SINGLE)[f"{Q}.weight"]
    assert torch.equal(checkpoint.read(f"{Q}.weight", tuple(expected.shape)), expected)


def test_the_flag_must_name_bitsandbytes_own_settings(written):
    for case, flags in ("nf4", ["nf4"]), ("nf4-double", ["nf4-double"]), ("fp4", []):
        for flag in "nf4", "nf4-double", "bitsandbytes":
            is_right = flag in (*flags, "bitsandbytes")
            with (
                nullcontext() if is_right else pytest.raises(ValueError, match="already quantized")
            ):
                opened(written / f"bnb-{case}" / "quantized", quantization=flag)


def test_bitsandbytes_8_bit_is_refused_by_name(written):
    with pytest.raises(ValueError, match="load_in_8bit"):
        read_spec(written / "bnb-int8" / "quantized")


def test_each_checkpoint_has_a_fingerprint_of_its_own(written):
    folders = [written / case / "quantized" for case in ("gptq-4", "gptq-8", "awq", "ct-nvfp4")]
    assert len({fingerprint(str(own), read_spec(own).lora_targets) for own in folders}) == 4
