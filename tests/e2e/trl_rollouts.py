"""Takes a server through some policy versions with TRL's own code. Prints the rollouts as JSON.

TRL's trainer needs FlashAttention, so this drives its client and its rollout loop directly. It runs
in the environment of `clients.txt`. The arguments are the server's URL and the versions' folders.
"""

import asyncio
import json
import sys
from types import SimpleNamespace

import aiohttp
from accelerate import PartialState
from peft import AutoPeftModelForCausalLM
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, select_adapter_sync

url, *versions = sys.argv[1:]
CONFIG = SimpleNamespace(
    max_completion_length=8, temperature=0.7, top_p=1.0, top_k=0, min_p=None, max_staleness=4,
    max_concurrent_rollouts=10**6, vllm_server_timeout=120,
)  # fmt: skip


class Loop(AsyncRolloutLoop):
    """The loop's calls to the server, without its dataset and its rewards."""

    model_version = 0

    def __init__(self, session):
        self.session, self.vllm_server_url, self.config = session, url, CONFIG
        self.sampling_replay, self.num_sampler_logprobs, self.eos_token_ids = False, 0, [1]
        self.lora_name = "trl-policy"


async def main():
    PartialState(cpu=True)
    client, rollouts = AsyncVLLMClient(url, timeout=120), []
    client.wait_for_server_ready()
    policy = AutoPeftModelForCausalLM.from_pretrained(versions[0], is_trainable=True)
    assert select_adapter_sync(client.get_server_info(), policy, CONFIG)
    async with aiohttp.ClientSession() as session:
        loop = Loop(session)
        await loop._check_sampling_replay()
        await loop._init_kv_cap()
        assert 1 < loop._kv_cap < CONFIG.max_concurrent_rollouts
        for loop.model_version, folder in enumerate(versions, 1):
            client.pause()
            client.load_lora_adapter(f"trl-policy-v{loop.model_version}", folder)
            client.resume()
            client.unload_lora_adapter(f"trl-policy-v{loop.model_version - 2}")
            turns = await asyncio.gather(*(loop.generate_one_turn([5, 6, 7]) for _ in range(3)))
            rollouts.append([(turn.output_ids, turn.output_log_probs) for turn in turns])
    print(json.dumps({"dtype": client.get_dtype(), "rollouts": rollouts}))


asyncio.run(main())
