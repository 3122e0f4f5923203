"""`polyrank check`: reports which adapters the server would accept, and its memory plan.

It runs the server's own validation, and needs no base weights, GPU or Ray.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ByteSize

from cluster.adapters.sources import locate_adapter
from cluster.adapters.validation import AdapterFit, AdapterValidator, check_name
from cluster.text.tokenizer import NoTokenizerError, Tokenizer
from cluster.types import Json
from deploy.cli.sizing import smallest_fit
from deploy.config.settings import Settings
from deploy.preflight import (
    check_generation_config,
    check_image_options,
    check_pins,
    engine_config,
    named_adapters,
    read_chat_template,
    request_defaults,
)
from lora.checkpoint.files import checked_digest
from lora.checkpoint.plan import ModuleUpdate
from worker.messages import BLOCK_TOKENS
from worker.models.files import has_weights
from worker.rank_plan import RankPlan
from worker.runner.memory import workspace_bytes
from worker.weights.checkpoint import Checkpoint


def check(
    settings: Settings, sources: list[str], as_json: bool, gpu_memory: int | None, lora_rank: int
) -> int:
    """Print the report for `sources` and the start-up adapters. Returns 1 for a refusal, else 0."""
    return _print(_report(settings, sources, gpu_memory, lora_rank), as_json)


def refuse_flags(model: str, cause: str, as_json: bool) -> int:
    """Print the report of a command whose flags are refused. Returns 1."""
    return _print(_empty_report(model) | {"ok": False, "error": cause}, as_json)


def _print(report: Json, as_json: bool) -> int:
    print(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _empty_report(model: str) -> Json:
    return {"version": 1, "model": model, "error": None, "memory": None, "adapters": []}


def _report(settings: Settings, sources: list[str], gpu_memory: int | None, lora_rank: int) -> Json:
    """The report as `--json` prints it. A refusal goes in an `error` field and is not raised."""
    report = _empty_report(settings.model)
    try:
        read_chat_template(settings)
        request_defaults(settings)
        named = named_adapters(settings)
        # Plan for GPUs unless `--device cpu` is given, because the check often runs on a machine
        # without the GPUs that will serve the model.
        engine = engine_config(settings, "cpu" if settings.device == "cpu" else "cuda")
        check_image_options(rank_plan := RankPlan(engine))
        if gpu_memory:
            is_fixed = "tensor_parallel_size" in settings.model_fields_set
            size = settings.tensor_parallel_size if is_fixed else None
            rank_plan, report["gpu"] = smallest_fit(rank_plan, gpu_memory, lora_rank, size)
        capacity = rank_plan.known_capacity()
        tokenizer = None
        # The tokenizer is optional: only the check of an adapter's added tokens needs it.
        with suppress(NoTokenizerError):
            check_generation_config(settings, tokenizer := Tokenizer(engine.model))
        if has_weights(engine.model):
            Checkpoint.checked(engine.model, rank_plan.spec)  # reads only the safetensors headers
    except (ValueError, OSError) as error:
        return report | {"ok": False, "error": str(error)}
    model_name = next(iter(settings.served_model_name), settings.model)
    validator = AdapterValidator(rank_plan, tokenizer, [settings.model, model_name])
    pages = {}
    for name, source in [*named.items(), *((None, source) for source in sources)]:
        try:
            if name is not None:
                check_name(name, model_name)
            fit = validator.validate_shapes(folder := locate_adapter(source, Path.cwd()), capacity)
            found = {"digest": checked_digest(folder)} | _summary(fit, rank_plan)
            found["notices"] = validator.notices(folder, fit)
            pages[name or ""] = fit.pages
        except (ValueError, OSError) as error:
            found = {"error": str(error)}
        report["adapters"].append({"name": name, "source": source, "error": None} | found)
    try:
        check_pins(settings, pages, capacity)
    except ValueError as error:
        report["error"] = str(error)
    ok = not any(part["error"] for part in [report, *report["adapters"]])
    return report | {"ok": ok, "memory": _memory(rank_plan)}


def _memory(rank_plan: RankPlan) -> Json:
    """The memory plan of one rank. Sizes are in bytes."""
    sequence_pages = rank_plan.capacity_of(0).sequence_pages(rank_plan.max_model_len)
    return {
        "ranks": rank_plan.shard.size,
        "dtype": str(rank_plan.dtype).removeprefix("torch."),
        "quantization": (own := rank_plan.spec.quantization) and own.method,
        "max_model_len": rank_plan.max_model_len,
        "weights": rank_plan.weight_bytes,
        "workspace": workspace_bytes(rank_plan) if rank_plan.config.on_gpu else None,
        "arena": rank_plan.arena_bytes,
        "page": rank_plan.page_bytes,
        "kv_per_token": rank_plan.page_bytes // BLOCK_TOKENS,
        "state_per_sequence": rank_plan.state_pages * rank_plan.page_bytes,
        "longest_sequence": sequence_pages * rank_plan.page_bytes,
    }


def _summary(fit: AdapterFit, rank_plan: RankPlan) -> Json:
    """An accepted adapter's size, its LoRA ranks by module type, and its other PEFT features."""
    plan, ranks = fit.plan, defaultdict(list)
    for module, update in plan.updates.items():
        if update.low_rank:
            # Drop the layer and expert numbers, to group modules of the same type.
            ranks[re.sub(r"^model\.(layers\.\d+\.)?|\d+\.", "", module)].append(
                update.low_rank.rank
            )
    special = {
        name for module, update in plan.updates.items() for name in _special_terms(module, update)
    }
    if plan.tower and not plan.tower.refusal:
        special.add("changes to the vision tower or the projector")
    if plan.invocation:
        special.add("activated LoRA")
    if plan.task != "generate":
        special.add(f"the task {plan.task}")
    if plan.vocabulary != rank_plan.spec.vocabulary.width:
        special.add(f"a vocabulary of {plan.vocabulary}")
    return {
        "bytes_per_rank": fit.pages * rank_plan.page_bytes,
        "modules": {
            name: {"count": len(lora_ranks), "ranks": sorted(set(lora_ranks))}
            for name, lora_ranks in ranks.items()
        },
        "special_terms": sorted(special),
        "inert_tensors": len(plan.inert),
    }


def _special_terms(module: str, update: ModuleUpdate) -> list[str]:
    """Labels for what the adapter does to this module besides the low-rank update."""
    names = {
        "DoRA": update.magnitude,
        "LoRA bias": update.lora_bias,
        "replaced norms" if module.endswith("norm") else "replaced biases": update.vector,
        f"a whole {module} (free if it equals the base's)": update.table,
        "trained token rows": update.token_rows,
    }
    return [name for name, key in names.items() if key]


def _lines(report: Json) -> Iterator[str]:
    """The report as lines of text."""

    def size(count: int) -> str:
        return ByteSize(count).human_readable(separator=" ")

    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}" + ("" if count == 1 else "s")

    if report["error"]:
        yield f"{report['model']}: refused: {report['error']}"
        return
    memory = report["memory"]
    ranks = "one rank" if memory["ranks"] == 1 else f"each of {memory['ranks']} ranks"
    packed = f", with {memory['quantization']} weights" if memory["quantization"] else ""
    yield f"{report['model']}: served in {memory['dtype']}{packed}. On {ranks}:"
    for label, key in [
        ("weights", "weights"),
        ("workspace", "workspace"),
        ("arena", "arena"),
        ("KV for each token", "kv_per_token"),
        ("state for each sequence", "state_per_sequence"),
        (f"one sequence of {memory['max_model_len']}", "longest_sequence"),
    ]:
        if memory[key]:
            yield f"  {label:<26}{size(memory[key]):>12}"
    if not memory["arena"]:
        yield "  The arena, for sequences and adapters, takes what weights and workspace leave."
    if gpu := report.get("gpu"):
        yield (
            f"With {size(gpu['memory'])} a GPU and --tensor-parallel-size {memory['ranks']}, the "
            "arena holds about"
        )
        yield f"  {counted(gpu['sequences'], 'sequence')} of {gpu['sequence_tokens']} tokens, or"
        yield (
            f"  {counted(gpu['adapters'], 'adapter')} of rank {gpu['lora_rank']} on every "
            f"projection, at {size(gpu['adapter_bytes'])} each, and "
            + counted(gpu["sequences_beside_adapters"], "sequence")
        )
    for adapter in report["adapters"]:
        label = "=".join(filter(None, (adapter["name"], adapter["source"])))
        if adapter["error"]:
            yield f"\n{label}: refused: {adapter['error']}"
            continue
        yield f"\n{label}: served, in {size(adapter['bytes_per_rank'])} on each rank"
        for name, found in adapter["modules"].items():
            yield f"  {name:<26}{found['count']:>6} at rank {', '.join(map(str, found['ranks']))}"
        yield from (f"  with {term}" for term in adapter["special_terms"])
        yield from (f"  notice: {notice}" for notice in adapter["notices"])
