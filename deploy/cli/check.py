"""`polyrank check`: the server's verdicts and memory plan, with no base weights, GPU or Ray."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ByteSize

from cluster.adapters.sources import locate_adapter
from cluster.adapters.validation import Fit, Inspector
from cluster.text.tokenizer import NoTokenizerError, Tokenizer
from cluster.types import Json
from deploy.config.settings import Settings
from deploy.preflight import check_generation_config, engine_config
from lora.checkpoint.files import checked_digest
from lora.checkpoint.plan import Terms
from worker.messages import PAGE_TOKENS
from worker.models.files import has_weights
from worker.rank_plan import Blueprint
from worker.weights.checkpoint import Checkpoint


def check(settings: Settings, sources: list[str], as_json: bool) -> int:
    """Print the report, and return the exit status."""
    report = _report(settings, sources)
    print(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _report(settings: Settings, sources: list[str]) -> Json:
    report: Json = {
        "version": 1,
        "model": settings.model,
        "error": None,
        "memory": None,
        "adapters": [],
    }
    try:
        # People check on a laptop what they will serve on GPUs.
        engine = engine_config(settings, "cpu" if settings.device == "cpu" else "cuda")
        blueprint = Blueprint(engine)
        capacity = blueprint.known_capacity()
        tokenizer = None
        with suppress(NoTokenizerError):  # `config.json` alone is enough for all but added tokens
            check_generation_config(settings, tokenizer := Tokenizer(engine.model))
        if has_weights(engine.model):
            Checkpoint.checked(engine.model, blueprint.spec)  # which reads only their headers
    except (ValueError, OSError) as error:
        return report | {"ok": False, "error": str(error)}
    inspector = Inspector(blueprint, tokenizer, [settings.model])
    for source in sources:
        try:
            fit = inspector.glance(folder := locate_adapter(source, Path.cwd()), capacity)
            found = {"digest": checked_digest(folder)} | _summary(fit, blueprint)
            found["notices"] = inspector.notices(folder, fit)
        except (ValueError, OSError) as error:
            found = {"error": str(error)}
        report["adapters"].append({"source": source, "error": None} | found)
    ok = not any(adapter["error"] for adapter in report["adapters"])
    return report | {"ok": ok, "memory": _memory(blueprint)}


def _memory(blueprint: Blueprint) -> Json:
    """In bytes, for each rank."""
    sequence_pages = math.ceil(blueprint.context / PAGE_TOKENS) + blueprint.state_pages
    return {
        "ranks": blueprint.shard.size,
        "dtype": str(blueprint.dtype).removeprefix("torch."),
        "max_model_len": blueprint.context,
        "weights": blueprint.weight_bytes,
        "workspace": blueprint.workspace_bytes if blueprint.config.on_gpu else None,
        "arena": blueprint.arena_bytes,
        "page": blueprint.page_bytes,
        "kv_per_token": blueprint.page_bytes // PAGE_TOKENS,
        "state_per_sequence": blueprint.state_pages * blueprint.page_bytes,
        "longest_sequence": sequence_pages * blueprint.page_bytes,
    }


def _summary(fit: Fit, blueprint: Blueprint) -> Json:
    plan, ranks = fit.plan, defaultdict(list)
    for module, terms in plan.terms.items():
        if terms.low_rank:
            ranks[re.sub(r"^model\.(layers\.\d+\.)?|\d+\.", "", module)].append(terms.low_rank.rank)
    special = {
        name for module, terms in plan.terms.items() for name in _special_terms(module, terms)
    }
    if plan.invocation:
        special.add("activated LoRA")
    if plan.vocabulary != blueprint.spec.vocabulary.width:
        special.add(f"a vocabulary of {plan.vocabulary}")
    return {
        "bytes_per_rank": fit.pages * blueprint.page_bytes,
        "modules": {
            name: {"count": len(own), "ranks": sorted(set(own))} for name, own in ranks.items()
        },
        "special_terms": sorted(special),
        "inert_tensors": len(plan.inert),
    }


def _special_terms(module: str, terms: Terms) -> list[str]:
    names = {
        "DoRA": terms.magnitude,
        "LoRA bias": terms.lora_bias,
        "replaced norms" if module.endswith("norm") else "replaced biases": terms.vector,
        f"a whole {module} (free if it equals the base's)": terms.table,
        "trained token rows": terms.token_rows,
    }
    return [name for name, key in names.items() if key]


def _lines(report: Json) -> Iterator[str]:
    def size(count: int) -> str:
        return ByteSize(count).human_readable(separator=" ")

    if report["error"]:
        yield f"{report['model']}: refused: {report['error']}"
        return
    memory = report["memory"]
    yield f"{report['model']}: served in {memory['dtype']}. On each of {memory['ranks']} ranks:"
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
    for adapter in report["adapters"]:
        if adapter["error"]:
            yield f"\n{adapter['source']}: refused: {adapter['error']}"
            continue
        yield f"\n{adapter['source']}: served, in {size(adapter['bytes_per_rank'])} on each rank"
        for name, found in adapter["modules"].items():
            yield f"  {name:<26}{found['count']:>6} at rank {', '.join(map(str, found['ranks']))}"
        yield from (f"  with {term}" for term in adapter["special_terms"])
        yield from (f"  notice: {notice}" for notice in adapter["notices"])
