"""One rank's start-up, and then its part in each step."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from lora.group import TPGroup
from worker.backend import KERNEL_NAMES, Backend
from worker.images.encoder import ImageEncoder
from worker.layers.builder import LayerBuilder
from worker.layers.decoder import Decoder
from worker.messages import Capacity
from worker.rank_plan import RankPlan
from worker.runner import memory, self_test
from worker.runner.adapter_loader import AdapterLoader
from worker.runner.graphs import Graphs
from worker.runner.readback import Readback
from worker.runner.runner import ModelRunner
from worker.scheduler.step import SchedulerOutput
from worker.weights.reader import BaseWeights

logger = logging.getLogger("polyrank")

GRAPHS = "cuda_graphs"  # their name in `Capacity.fallbacks`
AFTER_GRAPHS = {"project", "sample"}  # kernels that no graph contains
ELSEWHERE = "it failed on another rank"


class Worker:
    """Like vLLM's `Worker`, it owns one rank's model runner. It also owns its adapter loader.

    The constructor tests the kernels, loads the weights, sizes the arena and captures the graphs.
    Both it and `launch` run collectives, so every rank of a group must construct a worker and
    launch the same steps in the same order. `reports` carries this rank's `AdapterLoadResult`s to
    rank 0.
    """

    def __init__(
        self, rank_plan: RankPlan, weights: BaseWeights, group: TPGroup, reports: Connection
    ) -> None:
        config, self._group = rank_plan.config, group
        self._tests_itself = config.on_gpu if config.self_test is None else config.self_test
        self.pipelined = config.is_pipelined
        self.failures: dict[str, str] = {}  # the cause for each of `Capacity.fallbacks`
        self._backend = Backend.choose(config, rank_plan.dtype)
        if self._tests_itself:
            self._replace_failed_kernels(rank_plan, weights)

        build = LayerBuilder(rank_plan, weights, self._backend, group)
        self._model = Decoder(build)
        # If any rank's weights need a float32 arena, all ranks switch, so their page counts match.
        if build.may_widen and group.all_reduce(torch.tensor([int(build.needs_wide_arena)])):
            logger.warning("Some weights are too large for float16, so the arena holds float32")
            rank_plan = RankPlan(replace(config, dtype="float32"), group.shard.rank, rank_plan.spec)
            self._backend = replace(self._backend, storage_dtype=rank_plan.dtype)

        self.encoder: ImageEncoder | None = None
        image_refusal = self._load_tower(rank_plan, weights)

        logger.info("Preparing kernels; the first start compiles them")
        capacity = rank_plan.known_capacity() or self._measured_capacity(rank_plan)
        _log_capacity(capacity, rank_plan)
        self.runner = self._warm_runner(rank_plan, capacity)
        # The plain-torch twins read values back to the host, which a graph cannot do.
        has_twins = config.kernels == "reference" or self.failures.keys() - AFTER_GRAPHS
        if self.pipelined and not (config.enforce_eager or has_twins):
            self._capture_graphs(capacity)
        self.capacity = replace(
            capacity,
            fallbacks=tuple(self.failures),
            image_refusal=image_refusal,
            generates=self.runner.model.vocabulary.generates,
        )
        self.loader = AdapterLoader(self.runner.pool, weights, self._backend, config, reports)

    def launch(self, step: SchedulerOutput) -> Readback:
        """Start a step. On a GPU this only queues the work; on a CPU it runs the step to the end.

        Call this from the step loop. Only rank 0's `Readback` contains results.
        """
        with self.loader.pacer.step():
            # Apply the page copies first, since a load may have been given pages that a copy uses.
            self.runner.input_batch.apply(step)
            for load in step.loads:
                self.loader.start(load)
            return self.runner.compute(step) if step.chunks else Readback()

    def _load_tower(self, rank_plan: RankPlan, weights: BaseWeights) -> str:
        """On rank 0, set `encoder`. Returns why images cannot be served, or else nothing."""
        if rank_plan.config.language_model_only:
            return "the server was started with --language-model-only, so it takes no images"
        if not rank_plan.spec.vision:
            return "only text is served for this model"
        try:
            if rank_plan.shard.rank == 0:
                self.encoder = ImageEncoder(rank_plan, weights, self._backend)
        except (ValueError, OSError) as error:  # as in a fine-tune that was saved for text alone
            logger.warning("Only text is served: %s", error)
            return f"only text is served, since {error!s:.200}"
        return ""

    def _replace_failed_kernels(self, rank_plan: RankPlan, weights: BaseWeights) -> None:
        logger.info("Testing the kernels; the first start compiles them")
        twins = Backend.choose(replace(rank_plan.config, kernels="reference"), rank_plan.dtype)
        failures = self_test.check_kernels(rank_plan, weights.schemes, self._backend, twins)
        self._note_failures(KERNEL_NAMES, failures)
        for name, cause in self.failures.items():
            logger.warning(
                "The kernel %s failed its self-test, so its slow plain-torch twin runs in its "
                "place%s: %s",
                name,
                "" if name in AFTER_GRAPHS else ", with no graphs",
                cause,
            )
        self._backend = self._backend.with_kernels({n: twins.kernel(n) for n in self.failures})

    def _measured_capacity(self, rank_plan: RankPlan) -> Capacity:
        def run_step() -> None:
            # Padding touches no page, so the trial's arena needs only one.
            self._warm_runner(rank_plan, rank_plan.capacity_of(1))

        arena_bytes = memory.measured_arena_bytes(rank_plan, self._group, run_step)
        try:
            return rank_plan.capacity(arena_bytes)
        except ValueError as error:
            tokens = rank_plan.config.max_model_len
            wanted = f"--max-model-len {tokens}" if tokens else "one sequence"
            cause = memory.shortage(rank_plan, arena_bytes)
            raise ValueError(f"{wanted} does not fit: {cause}") from error

    def _warm_runner(self, rank_plan: RankPlan, capacity: Capacity) -> ModelRunner:
        config = rank_plan.config
        runner = ModelRunner(rank_plan, self._backend, self._model, self._group, capacity)
        runner.warm_up(rows=1, sequences=0)
        if self._backend.device.type != "cpu":  # where a kernel is compiled for each tile size
            for rows in sorted(
                {min(rows, config.token_budget) for rows in (1, 32, config.token_budget)}
            ):
                runner.warm_up(rows, min(config.max_decode_rows, rows))
        return runner

    def _capture_graphs(self, capacity: Capacity) -> None:
        runner = self.runner

        def warm_up() -> None:
            parts = runner.model, runner.input_batch, runner.pool, self._backend, runner.config
            runner.graphs = Graphs(*parts)

        def capture() -> None:
            assert runner.graphs is not None
            runner.graphs.capture()

        def check() -> str | None:
            return self_test.check_graph(runner, capacity) if self._tests_itself else None

        for stage in warm_up, capture, check:
            try:
                cause = stage()
            except Exception as error:  # it can be from torch, Triton, cuBLAS or NCCL
                cause = self_test.one_line(error)
                # A capture only records collectives. In the other stages, ranks now wait in one.
                if self._group.process_group and stage is not capture:
                    raise RuntimeError(f"a graph failed ({cause}); give --enforce-eager") from error
            self._note_failures([GRAPHS], {GRAPHS: cause} if cause else {})
            if GRAPHS in self.failures:
                logger.warning("A graph failed, so steps run eagerly: %s", self.failures[GRAPHS])
                runner.graphs = None
                return

    def _note_failures(self, names: Sequence[str], found: dict[str, str]) -> None:
        """Record what failed on any rank, since all ranks must run the same collectives."""
        counts = [int(name in found) for name in names]
        if self._group.process_group:
            counts = self._group.all_reduce(self._backend.upload(counts)).tolist()
        for name, count in zip(names, counts, strict=True):
            if count:
                self.failures[name] = found.get(name, ELSEWHERE)


def _log_capacity(capacity: Capacity, rank_plan: RankPlan) -> None:
    pages, tokens = capacity.pages, capacity.max_model_len
    logger.info("The arena has %d pages, %.0f MiB", pages, pages * capacity.page_bytes / 2**20)
    if tokens < rank_plan.max_model_len:
        logger.warning("The arena limits sequences to %d tokens; --cache-memory raises it", tokens)
