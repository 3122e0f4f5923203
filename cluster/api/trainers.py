"""The routes of vLLM and SGLang with which trainers inspect and pause a server."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from cluster.api.errors import ApiError
from cluster.config import ServiceConfig
from cluster.control.messages import STATUS_S, Pause, UnavailableError
from cluster.transport.client import EngineClient
from cluster.types import Json
from lora.checkpoint.config import MAX_RANK
from worker.messages import ResetPrefixCache
from worker.rank_plan import RankPlan

FIXED_BASE = "the base model's weights never change; load each version as a LoRA adapter"
NO_SLEEP = "the server cannot give up its GPU memory; share a card by --gpu-memory-utilization"
REFUSED = dict.fromkeys(("/sleep", "/wake_up", "/release_memory_occupation"), NO_SLEEP)
REFUSED |= dict.fromkeys((
    "/init_weight_transfer_engine", "/start_weight_update", "/update_weights",
    "/finish_weight_update", "/init_weights_update_group", "/update_weights_from_disk",
    "/update_weights_from_distributed", "/update_weights_from_tensor",
), FIXED_BASE)  # fmt: skip


def trainer_routes(config: ServiceConfig, engine_client: EngineClient) -> APIRouter:
    router, dtype = APIRouter(), RankPlan(config.engine).dtype

    @router.get("/version")
    async def get_version() -> Json:
        return {"version": version("polyrank")}

    @router.get("/server_info")
    async def server_info() -> Json:
        capacity = await engine_client.capacity()
        model = {
            "model": config.model_source,
            "dtype": str(dtype),
            "max_model_len": capacity.max_model_len,
            "logprobs_mode": config.defaults.logprobs_mode,
            "max_logprobs": config.max_logprobs,
        }
        lora = {"max_lora_rank": MAX_RANK, "max_loras": capacity.adapter_slots}
        # In vLLM a load reaches one data-parallel engine. Here it reaches every replica.
        parallel = {
            "data_parallel_size": 1,
            "tensor_parallel_size": config.engine.tensor_parallel_size,
        }
        parts = {"model_config": model, "lora_config": lora, "parallel_config": parallel}
        return {"vllm_config": parts}

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> Json:
        return {
            "model_path": config.model_source,
            "tokenizer_path": config.model_source,
            "served_model_name": config.model_name,
            "is_generation": (await engine_client.capacity()).generates,
        }

    @router.post("/pause")
    async def pause(mode: Literal["abort", "keep", "wait"] = "abort") -> Json:
        """New requests wait. Running ones go on, since a load never changes their adapter."""
        if not engine_client.ready:
            raise UnavailableError("no replica is ready")
        await engine_client.broadcast(Pause(True))
        while mode == "wait" and engine_client.paused and _is_busy(engine_client):
            await asyncio.sleep(STATUS_S)
        return {"status": "paused"}

    @router.post("/resume")
    async def resume() -> Json:
        await engine_client.broadcast(Pause(False))
        return {"status": "resumed"}

    @router.get("/is_paused")
    async def is_paused() -> Json:
        return {"is_paused": engine_client.paused}

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Json:
        await engine_client.broadcast(ResetPrefixCache())
        return {"success": True}

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache() -> PlainTextResponse:
        await reset_prefix_cache()
        return PlainTextResponse("The prefix cache is empty.")

    for path, cause in REFUSED.items():
        router.add_api_route(path, _refusing(cause), methods=["POST"], include_in_schema=False)
    return router


def _is_busy(engine_client: EngineClient) -> bool:
    statuses = engine_client.overview().replicas.values()
    return any(status.stats.running or status.stats.waiting for status in statuses)


def _refusing(cause: str) -> Callable[[], None]:
    def refuse() -> None:
        raise ApiError(cause)

    return refuse
