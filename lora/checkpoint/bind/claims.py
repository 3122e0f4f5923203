"""Tracking which of an adapter's tensors have been matched to a module of the model.

A key is parsed into a module name and a role, such as `lora_A.weight`. The binding functions claim
tensors by those two. A tensor that is still unclaimed at the end is a reason to refuse.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.plan import Factor, LowRank, ModuleUpdate
from lora.layout import NOT_TEXT, LoraTargets, renamed, text_name

FLOAT_TYPES = ("F32", "F16", "BF16")
# Parts of a key that PEFT's wrappers, torch.compile and activation checkpointing add.
WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|base_model\.model)\.|\.default\b")
BARE = re.compile(r"(layers|embed_tokens|embeddings|norm|norm_f)\b")  # The decoder's own modules
KEY = re.compile(
    r"(?P<module>.+?)(\.token_adapter)?\.(?P<role>lora_[AB]\.(weight|bias)|lora_embedding_[AB]"
    r"|lora_magnitude_vector|trainable_tokens_delta"
    r"|(base_layer\.|modules_to_save\.|original_module\.)?(weight|bias))((?<=vector)\.weight)?"
)


class TensorInfo(NamedTuple):
    """A tensor's shape, and its dtype as safetensors names it, such as `BF16`."""

    shape: tuple[int, ...]
    dtype: str


class TensorClaims:
    """The state of one `bind` call: unclaimed tensors, reasons to refuse, and warnings.

    Methods record a problem and carry on, so that the user sees all problems at once. A `module`
    argument is a name in this server's model. A `path` is the name in the model that the adapter
    was trained on, which is what the patterns in its config match.
    """

    def __init__(
        self, config: AdapterConfig, header: Mapping[str, TensorInfo], lora_targets: LoraTargets
    ) -> None:
        self.config, self.header, self._targets = config, header, lora_targets
        self.inert: list[str] = []  # Keys of tensors that cannot affect text output
        self.notices: dict[str, None] = {}  # Warnings; the dict serves as an ordered set
        self._reasons: list[str] = []
        self._unclaimed: dict[tuple[str, str], str] = {}  # (module, role) -> key
        self._decoder_prefix = "model."  # The decoder's prefix in the trainer's model class
        self._head_prefix = ""  # The LM head's prefix in that class
        self._paths: dict[str, str] = {}  # By module, where the trainer's model had another name
        self.is_headless = False  # Whether the trainer's model was the decoder alone
        may_lack_head = config.task_type in (None, "FEATURE_EXTRACTION")
        for key in header:
            bare = WRAPPERS.sub("", key)
            is_tower = lora_targets.multimodal and NOT_TEXT.match(bare)
            if is_tower or text_name(bare).startswith(lora_targets.unused):
                self.inert.append(key)
            elif found := KEY.fullmatch(bare):
                name = text_name(found["module"])
                if may_lack_head and BARE.match(name):
                    name, self.is_headless = f"model.{name}", True
                if (module := renamed(f"{name}.", lora_targets.renames)[:-1]) != name:
                    self._paths[module] = found["module"]
                parsed = module, found["role"].removeprefix("base_layer.")
                if (other := self._unclaimed.setdefault(parsed, key)) != key:
                    self.refuse(f"{key} and {other} name the same tensor")
                if found["module"].startswith("language_model."):
                    self._head_prefix = "language_model."
                if name.startswith("model."):
                    self._decoder_prefix = found["module"].removesuffix(name.removeprefix("model."))
            else:
                self.refuse(f"{key} is of no kind that is supported")

    def refuse(self, reason: str) -> None:
        self._reasons.append(reason)

    def notice(self, text: str) -> None:
        self.notices[text] = None

    def path(self, module: str) -> str:
        """Return a module's name in the trainer's model, to match against the adapter's config."""
        if module in self._paths:
            return self._paths[module]
        if module.startswith("model."):
            return self._decoder_prefix + module.removeprefix("model.")
        return self._head_prefix + module

    def peek(self, module: str, role: str) -> TensorInfo | None:
        """Return an unclaimed tensor's shape and dtype without claiming it."""
        key = self._unclaimed.get((module, role))
        return self.header[key] if key else None

    def take(
        self, module: str, role: str, *shape: int, why: str = "",
        also: tuple[int, ...] | None = None,
    ) -> str | None:  # fmt: skip
        """Claim a tensor and return its key, or return `None` if there is no such tensor.

        Records a refusal unless the tensor has one of `FLOAT_TYPES`, and its shape is `shape` or
        the alternative `also`. `why` follows the expected shape in the message.
        """
        if key := self._unclaimed.pop((module, role), None):
            found = self.header[key]
            if found.shape != shape and found.shape != also:
                self.refuse(
                    f"{key} has shape {list(found.shape)}, "
                    f"expected {list(shape)}{why} on this model"
                )
            if found.dtype not in FLOAT_TYPES:
                self.refuse(f"{key} is {found.dtype}, expected one of {', '.join(FLOAT_TYPES)}")
        return key

    def saved_weight(self, module: str, *shape: int) -> str | None:
        """Claim the full weight saved for a module, as by `modules_to_save`, and return its key.

        PEFT may write up to three copies, and all are claimed. `weight` takes precedence over
        `modules_to_save.weight`, and `original_module.weight` is never used.
        """
        roles = "weight", "modules_to_save.weight", "original_module.weight"
        plain, trained, _ = (self.take(module, role, *shape) for role in roles)
        if not (plain or trained) and self.config.saves(self.path(module)):
            self.refuse(f"modules_to_save names {module}, but the file has no weight for it")
        return plain or trained

    def pair(
        self, holder: str, path: str, selected: bool, outputs: int, inputs: int, copies: int = 1,
        roles: tuple[str, str] = ("lora_A.weight", "lora_B.weight"), b_per_expert: bool = False,
    ) -> LowRank | None:  # fmt: skip
        """Claim a module's A and B. Returns `None` if either is missing.

        `holder` is the module name in the tensors' keys, and `path` determines the rank and scale.
        `selected` says whether the config targets the module. `copies` is the number of experts
        stacked in the tensors: A is `[copies * rank, inputs]` and B is `[outputs, copies * rank]`.
        With `b_per_expert`, B may also be `[outputs, copies, rank]`.
        """
        if not any(self.peek(holder, role) for role in roles):
            if selected and self.config.init_lora_weights is False:
                self.refuse(f"{path} is selected but has no tensors, so PEFT would use random ones")
            return None
        rank = self.config.rank(path)
        a = self.take(holder, roles[0], copies * rank, inputs, why=f" for rank {rank}")
        also = (outputs, copies, rank) if b_per_expert else None
        b = self.take(holder, roles[1], outputs, copies * rank, why=f" for rank {rank}", also=also)
        if not selected:
            self.refuse(f"{path} has tensors, but the config's targets and layers do not select it")
        if a and b:
            return LowRank(Factor(a), Factor(b), rank, self.config.scale(path))
        self.refuse(f"{path} has no {roles[bool(a)].removesuffix('.weight')} to complete its pair")
        return None

    def claim_dora_and_bias(
        self, module: str, low_rank: LowRank | None, outputs: int
    ) -> ModuleUpdate:
        """Claim the DoRA magnitude and `lora_B` bias that go with `low_rank`, and return all three.

        Records a refusal unless each is present exactly when the config enables it.
        """
        if low_rank is None:
            return ModuleUpdate()
        keys = []
        for role, option in ("lora_magnitude_vector", "use_dora"), ("lora_B.bias", "lora_bias"):
            keys.append(key := self.take(module, role, outputs))
            if bool(key) != getattr(self.config, option):
                state = (
                    f"is not set, but there is {key}"
                    if key
                    else f"is set, but {module} has no {role}"
                )
                self.refuse(f"{option} {state}")
        return ModuleUpdate(low_rank, magnitude=keys[0], lora_bias=keys[1])

    def finish(self, modules: Collection[str]) -> list[str]:
        """Refuse each unclaimed tensor, and return all reasons. `modules` are the model's."""
        for (module, role), key in self._unclaimed.items():
            if {module, f"{module}.weight"} & self._targets.fixed:
                self.refuse(f"{key}: adapting {module} is not supported")
            elif module.replace(".base_layer", "").endswith(".experts"):
                self.refuse(f"{key} is for no stack of experts' weights that the config selects")
            elif module not in modules:
                self.refuse(f"{key}: the model has no such module; is the adapter for this model?")
            elif role.endswith("weight") and not role.startswith("lora"):
                self.refuse(
                    f"{key} replaces a whole projection, which is not supported; use LoRA on it"
                )
            else:
                self.refuse(f"{key} has no use in this module with this config")
        return self._reasons
