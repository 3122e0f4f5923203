"""An adapter is served as PEFT means it, or refused with the cause."""

import json
import random
import shutil
from dataclasses import fields

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from lora.checkpoint.config import EXPECTED, NO_EFFECT, NOT_SERVED, AdapterConfig
from lora.checkpoint.files import checked_digest, read_plan
from lora.checkpoint.folder import CONFIG, WEIGHTS
from lora.checkpoint.refusal import RefusedError
from tests.tiny import reference_model, save_adapter, save_model
from worker.models.families import read_spec

Q = "base_model.model.model.layers.0.self_attn.q_proj"


class Copy:
    """A good adapter, to be changed."""

    def __init__(self, zoo, folder):
        self.folder, self.lora_targets = folder, read_spec(zoo.model("llama")).lora_targets
        shutil.copytree(zoo.adapter("llama", "all-r3"), folder)

    def configure(self, **changes):
        path = self.folder / CONFIG
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def rewrite(self, change):
        save_file(change(load_file(self.folder / WEIGHTS)), self.folder / WEIGHTS)

    def terms(self):
        plan = read_plan(self.folder, self.lora_targets)
        checked_digest(self.folder)
        return {module: terms.low_rank[2:] for module, terms in plan.updates.items()}

    def refused(self, cause):
        with pytest.raises(RefusedError, match=cause):
            self.terms()


@pytest.fixture
def copy(zoo, tmp_path):
    return Copy(zoo, tmp_path / "adapter")


def test_every_field_that_peft_has_is_ruled_on():
    assert {field.name for field in fields(LoraConfig)} <= {
        "peft_type",
        *EXPECTED,
        *NO_EFFECT,
        *NOT_SERVED,
    }


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "LOHA"), ("peft_type", None), ("task_type", "SEQ_CLS"), ("r", 0), ("r", -1),
        ("r", 513), ("r", "3"), ("r", True), ("lora_alpha", 0), ("lora_alpha", float("nan")),
        ("lora_alpha", "6"), ("use_rslora", "false"), ("rank_pattern", {"q_proj": 0}),
        ("rank_pattern", {"(": 3}), ("alpha_pattern", {"q_proj": 0}), ("alpha_pattern", [1]),
        ("target_modules", "*_proj"), ("target_modules", [1]), ("exclude_modules", 3),
        ("layers_to_transform", "0"), ("layers_pattern", 7), ("bias", "some"),
        ("init_lora_weights", "pissa"), ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"), ("init_lora_weights", "loftq"),
        ("init_lora_weights", "lora_ga"),
        ("alora_invocation_tokens", [-1]), ("layer_replication", [[0, 2]]), ("use_dora", True),
        ("target_parameters", "gate"),
        ("kasa_config", {"beta": 1}), ("arrow_config", {"top_k": 2}),
        ("use_bdlora", {"nblocks": 2}),
        ("init_lora_weights", "corda"), ("trainable_token_indices", {"a": 1}), ("lora_bias", 1),
    ],
)  # fmt: skip
def test_a_config_field_is_refused_by_name(copy, field, value):
    copy.configure(**{field: value})
    copy.refused(field)


def test_regexes_that_are_odd_or_endless(copy):
    expected = copy.terms()
    copy.configure(target_modules="(?i).*_PROJ")
    assert copy.terms() == expected
    copy.configure(target_modules="a)|(b")
    copy.refused("target_modules")
    copy.configure(target_modules=r"(?:(.|..|.*)*\1)*\d{9}")
    copy.refused("timed out")


def test_fields_that_are_unset_or_harmless_change_nothing(copy):
    expected = copy.terms()
    copy.configure(
        a=None, b=False, c=[], d={}, e="", lora_dropout=0.5, fan_in_fan_out=True, task_type=None
    )
    assert copy.terms() == expected


@pytest.mark.parametrize("value", [True, 0])
def test_an_unknown_field_is_refused_if_a_newer_peft_may_obey_it(copy, value):
    copy.configure(novel_option=value, peft_version="0.99.0")
    copy.refused("novel_option")


def test_a_whole_trained_projection_is_refused(zoo, copy):
    save_adapter(
        copy.folder, zoo.model("llama"), target_modules=["q_proj"], modules_to_save=["o_proj"]
    )
    copy.refused("o_proj.weight replaces a whole projection")


def test_another_peft_method_is_refused(zoo, copy):
    get_peft_model(reference_model(zoo.model("llama")), IA3Config()).save_pretrained(copy.folder)
    copy.refused("peft_type is 'IA3'")


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        ({"hidden_size": 48}, r"has shape \[3, 48\], expected \[3, 40\]"),
        ({"num_hidden_layers": 3}, r"layers\.2.*no such module"),
    ],
)
def test_an_adapter_for_another_model_is_refused(copy, tmp_path, geometry, cause):
    save_model(tmp_path / "other", "llama", **geometry)
    save_adapter(copy.folder, tmp_path / "other", r=3)
    copy.refused(cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.lora_B.weight": None}, "no lora_B"),
        ({f"{Q}.lora_B.weight": torch.ones(1, 3)}, r"shape \[1, 3\], expected \[64, 3\]"),
        ({f"{Q}.lora_A.weight": torch.ones(120)}, r"shape \[120\]"),
        ({f"{Q}.lora_A.weight": torch.ones(3, 40, dtype=torch.int8)}, "is I8"),
        ({f"{Q}.lora_A.weight": torch.full((3, 40), torch.nan)}, "q_proj.lora_A.weight holds NaN"),
        ({f"{Q}.lora_A.weight": torch.full((3, 40), -torch.inf).half()}, "or infinite"),
        ({f"{Q}.lora_A.weight": torch.full((3, 40), torch.inf).bfloat16()}, "or infinite"),
        ({f"{Q}.lora_A.weight": torch.full((3, 40), torch.inf).half()}, "infinite"),
        ({f"{Q}.lora_A.default.weight": torch.ones(3, 40)}, "the same tensor"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector"),
        ({f"{Q}.bias": torch.ones(64)}, "q_proj.bias has no use"),
    ],
)
def test_a_tensor_is_refused_by_name(copy, changes, cause):
    copy.rewrite(lambda old: {key: t for key, t in (old | changes).items() if t is not None})
    copy.refused(cause)


def test_the_config_and_the_tensors_must_agree(copy):
    copy.configure(r=4)
    copy.refused(r"expected \[4, 40\] for rank 4.*and 22 more")
    copy.configure(r=3, target_modules=["q_proj"])
    copy.refused("k_proj has tensors, but")


def test_a_selected_module_with_no_tensors(copy):
    copy.rewrite(lambda old: {key: t for key, t in old.items() if not key.startswith(Q)})
    assert len(copy.terms()) == 13
    copy.configure(init_lora_weights=False)
    copy.refused("q_proj is selected but has no tensors")
    copy.configure(init_lora_weights=True)
    copy.rewrite(lambda _: {})
    copy.refused("no tensors")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (".weight", ".default.weight"),
        ("base_model.model.", ""),
        ("base_model.model.", "_orig_mod.base_model.model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        (".self_attn", "._checkpoint_wrapped_module.self_attn"),
    ],
)
def test_key_forms_that_exports_leave(copy, old, new):
    expected = copy.terms()
    copy.rewrite(lambda tensors: {key.replace(old, new): t for key, t in tensors.items()})
    assert copy.terms() == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(copy, encoding):
    expected, path = copy.terms(), copy.folder / CONFIG
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert copy.terms() == expected


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (WEIGHTS, lambda data: data[:-100], "cut off"),
        (WEIGHTS, lambda _: b"", "cut off"),
        (WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS"),
        (CONFIG, lambda data: data[:-5], "not valid JSON"),
        (CONFIG, lambda _: b"[" * 100_000, "not valid JSON"),
        (CONFIG, lambda _: b"[]", "JSON object"),
    ],
)
def test_a_damaged_file(copy, name, change, cause):
    (copy.folder / name).write_bytes(change((copy.folder / name).read_bytes()))
    copy.refused(cause)


def test_missing_files(copy):
    (copy.folder / WEIGHTS).unlink()
    copy.refused(f"has no {WEIGHTS}")
    (copy.folder / CONFIG).unlink()
    copy.refused(f"has no {CONFIG}")


def test_the_digest_follows_the_content_and_not_the_place(zoo, copy):
    digests = [checked_digest(zoo.adapter("llama", "all-r3")), checked_digest(copy.folder)]
    copy.configure(lora_alpha=7)
    digests.append(checked_digest(copy.folder))
    copy.rewrite(lambda old: old | {f"{Q}.lora_A.weight": torch.ones(3, 40)})
    digests.append(checked_digest(copy.folder))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("ignore")
def test_selection_ranks_and_scales_are_pefts(zoo, seed):
    draw = random.Random(seed)
    names = ["q_proj", "self_attn.k_proj", "1.mlp.up_proj", "proj", "model.layers.0.mlp.down_proj"]
    regexes = [
        r".*\.(q|v|gate)_proj",
        r"model\.layers\.1\..*proj",
        "^model.layers.0.mlp.*",
        "._proj",
    ]
    keys = draw.sample(names + regexes, 4)
    options = {
        "target_modules": draw.choice(
            [draw.choice(regexes[:2]), ["o_proj", *draw.sample(names, 3)]]
        ),
        "exclude_modules": draw.choice([None, draw.sample(names, 1), ".*v_proj"]),
        "rank_pattern": {key: draw.randint(1, 9) for key in keys[:3]},
        "alpha_pattern": {key: draw.randint(1, 9) for key in reversed(keys[1:])},
        "use_rslora": draw.random() < 0.5,
    }
    if isinstance(options["target_modules"], list):
        options["layers_to_transform"] = layers = draw.choice([None, 0, 1, [1], [0, 1], []])
        options["layers_pattern"] = (
            draw.choice([None, "layers", ["h", "layers"]]) if layers else None
        )
    adapted = get_peft_model(
        reference_model(zoo.model("llama")), LoraConfig(**options)
    ).base_model.model
    expected = {
        n: (m.r["default"], m.scaling["default"])
        for n, m in adapted.named_modules()
        if hasattr(m, "r")
    }
    config = AdapterConfig.read(json.dumps({"peft_type": "LORA"} | options).encode())
    modules = [
        m.name for p in read_spec(zoo.model("llama")).lora_targets.projections for m in p.modules
    ]
    assert {m: (config.rank(m), config.scale(m)) for m in modules if config.selects(m)} == expected
