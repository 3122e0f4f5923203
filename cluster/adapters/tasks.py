"""What the base model and each adapter can be asked for."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cluster.config import ServiceConfig
from cluster.state.storage import local_copy
from lora.checkpoint.plan import LoadPlan
from lora.checkpoint.pooler import Pooler
from lora.checkpoint.refusal import RefusedError
from lora.layout import Task
from worker.models.files import locate
from worker.models.spec import ModelSpec


@dataclass(frozen=True)
class Abilities:
    """An adapter that generates has the base model's. Any other has only its own task."""

    task: Task
    generates: bool  # provided that the checkpoint has an LM head
    hidden_size: int
    labels: int  # of a classifier
    pooler: Pooler
    refusal: str = ""  # unless empty, why the base model's files do not let it pool

    @classmethod
    def of_base(cls, config: ServiceConfig, spec: ModelSpec) -> Self:
        task, pooler, refusal = spec.task, Pooler(), ""
        if config.runner == "generate":
            task = "generate"
        elif config.runner == "pooling" and task == "generate":
            task = "embed"
        try:
            pooler = pooler.with_files(locate(config.engine.model), config.engine.hf_overrides)
        except RefusedError as error:
            refusal = str(error)
        pooler = replace(pooler, pad_token_id=spec.pad_token_id)
        pooler = pooler.overridden(config.defaults.pooler_config)
        return cls(task, True, spec.hidden.width, spec.labels, pooler, refusal)

    def of_adapter(self, plan: LoadPlan, location: str, pooler_files: list[str]) -> Self:
        """Those of a stored adapter on this base. It blocks to read `pooler_files`."""
        if plan.task == "generate":
            return self
        pooler, labels = self.pooler, self.labels
        if plan.head:  # the base model's labels are not this head's
            pooler, labels = replace(pooler, labels=(), problem_type=None), plan.head.labels
        if pooler_files:
            with local_copy(location, pooler_files) as folder:
                pooler = pooler.with_files(Path(folder))
        return replace(self, task=plan.task, generates=False, labels=labels, pooler=pooler)
