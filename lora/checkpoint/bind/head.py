"""Finding an adapter's task, and binding a classifier's head."""

from lora.checkpoint.bind.claims import TensorClaims
from lora.checkpoint.folder import HEAD_NAMES, POOLING_TASKS
from lora.checkpoint.plan import Head
from lora.layout import SCORE, LoraTargets, Task


def bind_head(claims: TensorClaims, lora_targets: LoraTargets) -> tuple[Task, Head | None]:
    """Return the adapter's task, and the head that it brings.

    With no `task_type`, the tensors decide: transformers' token classifiers have a bias, and its
    sequence classifiers have none.
    """
    task_type, head = claims.config.task_type, None
    task = POOLING_TASKS.get(task_type or "", "embed" if claims.is_headless else "generate")
    if task_type is None or task in ("classify", "token_classify"):
        head = _claim_head(claims, lora_targets.hidden.width)
    if task_type is None and head:
        task = "token_classify" if head.bias else "classify"
    if task == "classify" and head and head.bias:
        claims.refuse(f"{head.bias} has no use, since a sequence classifier has no bias")
    if task in ("classify", "token_classify") and not (head or lora_targets.task == task):
        claims.refuse(
            f"task_type is {task_type}, but neither it nor the model has a {SCORE}.weight, so PEFT "
            f"would use a random one; train it with {SCORE} in modules_to_save"
        )
    return task, head


def _claim_head(claims: TensorClaims, hidden: int) -> Head | None:
    for name in HEAD_NAMES:
        info = claims.peek(name, "weight") or claims.peek(name, "modules_to_save.weight")
        if info and info.shape and (labels := info.shape[0]):
            roles = "bias", "modules_to_save.bias", "original_module.bias"
            plain, trained, _ = (claims.take(name, role, labels) for role in roles)
            return Head(str(claims.saved_weight(name, labels, hidden)), plain or trained, labels)
    return None
