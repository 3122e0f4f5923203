"""Launch commands in the style of model cards, recipes and trainers' docs."""

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
YARN_JSON = """'{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'"""
QWEN = {"reasoning_parser": "think", "tool_call_parser": "qwen3_xml"}
GLM = {"reasoning_parser": "think", "tool_call_parser": "glm45"}

# Each command, with the settings that it means.
STARTING_COMMANDS = {
    "Qwen3, older vLLM": (
        "vllm serve Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1",
        {"model": "Qwen/Qwen3-8B", "reasoning_parser": "think"},
    ),
    "Qwen3, YaRN": (
        f"vllm serve Qwen/Qwen3-8B --rope-scaling {YARN_JSON} --max-model-len 131072",
        {"model": "Qwen/Qwen3-8B", "hf_overrides": {"rope_scaling": YARN}, "max_model_len": 131072},
    ),
    "Qwen3, YaRN on SGLang": (
        "python -m sglang.launch_server --model-path Qwen/Qwen3-8B --reasoning-parser qwen3 "
        f"""--json-model-override-args '{{"rope_scaling":{YARN_JSON[1:-1]}}}'""",
        {"model": "Qwen/Qwen3-8B", "hf_overrides": {"rope_scaling": YARN},
         "reasoning_parser": "think"},
    ),
    "Qwen3-Next": (
        """VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve Qwen/Qwen3-Next-80B-A3B-Instruct \\
          --port 8000 --tensor-parallel-size 4 --max-model-len 262144 --tokenizer-mode auto \\
          --speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}' \\
          --no-enable-chunked-prefill""",
        {"model": "Qwen/Qwen3-Next-80B-A3B-Instruct", "tensor_parallel_size": 4,
         "max_model_len": 262144},
    ),
    "Qwen3-Coder": (
        """VLLM_USE_DEEP_GEMM=1 vllm serve Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8 \\
          --max-model-len 131072 --enable-expert-parallel --data-parallel-size 8 \\
          --enable-auto-tool-choice --tool-call-parser qwen3_coder""",
        {"model": "Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8", "max_model_len": 131072,
         "replicas": 8, "tool_call_parser": "qwen3_xml"},
    ),
    "Qwen3.5": (
        """vllm serve Qwen/Qwen3.5-9B --port 8000 --tensor-parallel-size 1 \\
          --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder \\
          --media-io-kwargs '{"video": {"num_frames": -1}}' \\
          --default-chat-template-kwargs '{"enable_thinking": false}'""",
        {"model": "Qwen/Qwen3.5-9B", "default_chat_template_kwargs": {"enable_thinking": False}}
        | QWEN,
    ),
    "Qwen3.5, text only": (
        """vllm serve Qwen/Qwen3.5-397B-A17B-FP8 -dp 8 --enable-expert-parallel \\
          --language-model-only --reasoning-parser qwen3 --enable-prefix-caching""",
        {"model": "Qwen/Qwen3.5-397B-A17B-FP8", "replicas": 8, "language_model_only": True,
         "reasoning_parser": "think"},
    ),
    "Qwen3.5 on SGLang": (
        """python -m sglang.launch_server --model-path Qwen/Qwen3.5-9B --port 8000 --tp-size 1 \\
          --mem-fraction-static 0.8 --context-length 262144 --reasoning-parser qwen3 \\
          --tool-call-parser qwen3_coder --speculative-algo NEXTN --speculative-num-steps 3 \\
          --speculative-eagle-topk 1 --speculative-num-draft-tokens 4""",
        {"model": "Qwen/Qwen3.5-9B", "gpu_memory_utilization": 0.8, "max_model_len": 262144} | QWEN,
    ),
    "Qwen3-VL": (
        """vllm serve Qwen/Qwen3-VL-235B-A22B-Instruct --tensor-parallel-size 8 \\
          --mm-encoder-tp-mode data --limit-mm-per-prompt.video 0 --async-scheduling \\
          --mm-processor-cache-gb 0 --max-num-seqs 128""",
        {"model": "Qwen/Qwen3-VL-235B-A22B-Instruct", "tensor_parallel_size": 8,
         "limit_mm_per_prompt": {"video": 0}, "max_num_seqs": 128},
    ),
    "Qwen2.5-VL": (
        "vllm serve Qwen/Qwen2.5-VL-7B-Instruct --host 0.0.0.0 --dtype bfloat16 "
        "--limit-mm-per-prompt image=5,video=5",
        {"model": "Qwen/Qwen2.5-VL-7B-Instruct", "host": "0.0.0.0", "dtype": "bfloat16",
         "limit_mm_per_prompt": {"image": 5, "video": 5}},
    ),
    "Gemma 3, in Docker": (
        """docker run --runtime nvidia --gpus all -v ~/models:/root/.cache/huggingface \\
          -p 8000:8000 --ipc=host vllm/vllm-openai:latest --model google/gemma-3-27b-it \\
          --max-model-len 32k --disable-log-requests""",
        {"model": "google/gemma-3-27b-it", "max_model_len": 32000},
    ),
    "Gemma 4": (
        """vllm serve google/gemma-4-31B-it --tensor-parallel-size 2 --enable-auto-tool-choice \\
          --reasoning-parser gemma4 --tool-call-parser gemma4 --async-scheduling \\
          --limit-mm-per-prompt '{"image": 4, "audio": 0}'""",
        {"model": "google/gemma-4-31B-it", "tensor_parallel_size": 2, "reasoning_parser": "gemma4",
         "tool_call_parser": "gemma4", "limit_mm_per_prompt": {"image": 4, "audio": 0}},
    ),
    "gpt-oss": (
        """vllm serve openai/gpt-oss-120b --kv-cache-dtype fp8 --no-enable-prefix-caching \\
          --max-cudagraph-capture-size 2048 --max-num-batched-tokens 8192 --stream-interval 20 \\
          -cc.pass_config.fuse_allreduce_rms=true --tool-call-parser openai""",
        {"model": "openai/gpt-oss-120b", "kv_cache_dtype": "fp8", "prefix_caching": False,
         "max_num_batched_tokens": 8192, "tool_call_parser": "openai"},
    ),
    "gpt-oss on SGLang": (
        "sglang serve openai/gpt-oss-120b --tp 4 --reasoning-parser gpt-oss "
        "--tool-call-parser gpt-oss --attention-backend triton",
        {"model": "openai/gpt-oss-120b", "tensor_parallel_size": 4, "tool_call_parser": "openai",
         "reasoning_parser": "openai_gptoss"},
    ),
    "DeepSeek-R1 distilled": (
        "vllm serve deepseek-ai/DeepSeek-R1-Distill-Qwen-32B --tensor-parallel-size 2 "
        "--max-model-len 32768 --enforce-eager",
        {"model": "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B", "tensor_parallel_size": 2,
         "max_model_len": 32768, "enforce_eager": True},
    ),
    "DeepSeek-V3 on SGLang": (
        """python3 -m sglang.launch_server --model deepseek-ai/DeepSeek-V3 --tp 8 --dp 8 \\
          --enable-dp-attention --trust-remote-code --enable-torch-compile \\
          --tool-call-parser deepseekv3""",
        {"model": "deepseek-ai/DeepSeek-V3", "tensor_parallel_size": 8,
         "tool_call_parser": "deepseek_v3"},
    ),
    "GLM-4.7": (
        """vllm serve zai-org/GLM-4.7-FP8 --tensor-parallel-size 4 \\
          --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 \\
          --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice \\
          --served-model-name glm-4.7-fp8""",
        {"model": "zai-org/GLM-4.7-FP8", "tensor_parallel_size": 4,
         "served_model_name": "glm-4.7-fp8"} | GLM,
    ),
    "GLM-4.5 on SGLang": (
        """python3 -m sglang.launch_server --model-path zai-org/GLM-4.5-Air --tp-size 8 \\
          --tool-call-parser glm45 --reasoning-parser glm45 --speculative-algorithm EAGLE \\
          --mem-fraction-static 0.7 --disable-shared-experts-fusion --host 0.0.0.0""",
        {"model": "zai-org/GLM-4.5-Air", "tensor_parallel_size": 8, "host": "0.0.0.0",
         "gpu_memory_utilization": 0.7} | GLM,
    ),
    "Mistral Small": (
        """vllm serve mistralai/Mistral-Small-3.2-24B-Instruct-2506 --tokenizer_mode mistral \\
          --config_format mistral --load_format mistral --tool-call-parser mistral \\
          --enable-auto-tool-choice --limit_mm_per_prompt 'image=10' --tensor-parallel-size 2""",
        {"model": "mistralai/Mistral-Small-3.2-24B-Instruct-2506", "tool_call_parser": "mistral",
         "limit_mm_per_prompt": {"image": 10}, "tensor_parallel_size": 2},
    ),
    "Nemotron Nano 2": (
        "vllm serve nvidia/NVIDIA-Nemotron-Nano-9B-v2 --trust-remote-code --max-num-seqs 64 "
        "--mamba_ssm_cache_dtype float32",
        {"model": "nvidia/NVIDIA-Nemotron-Nano-9B-v2", "max_num_seqs": 64},
    ),
    "Nemotron 3 on SGLang": (
        """python3 -m sglang.launch_server --model nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 \\
          --trust-remote-code --tp 1 --attention-backend flashinfer \\
          --tool-call-parser qwen3_coder --reasoning-parser nano_v3""",
        {"model": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"} | QWEN,
    ),
    "Granite 4": (
        "vllm serve ibm-granite/granite-4.0-h-small --tool-call-parser granite4 "
        "--enable-auto-tool-choice",
        {"model": "ibm-granite/granite-4.0-h-small", "tool_call_parser": "hermes"},
    ),
    "Qwen3-Embedding": (
        "vllm serve Qwen/Qwen3-Embedding-0.6B --task embed",
        {"model": "Qwen/Qwen3-Embedding-0.6B", "runner": "pooling"},
    ),
    "E5-Mistral": (
        "vllm serve intfloat/e5-mistral-7b-instruct --runner pooling --convert embed "
        """--pooler-config '{"pooling_type": "LAST"}'""",
        {"model": "intfloat/e5-mistral-7b-instruct", "runner": "pooling",
         "pooler_config": {"pooling_type": "LAST"}},
    ),
    "Skywork reward on SGLang": (
        "python -m sglang.launch_server --model-path Skywork/Skywork-Reward-V2-Llama-3.1-8B "
        "--mem-fraction-static 0.9 --tp 1 --context-length 16384 --is-embedding &",
        {"model": "Skywork/Skywork-Reward-V2-Llama-3.1-8B", "runner": "pooling",
         "max_model_len": 16384},
    ),
    "TRL's AsyncGRPO": (
        """CUDA_VISIBLE_DEVICES=0 VLLM_SERVER_DEV_MODE=1 vllm serve Qwen/Qwen3-4B \\
          --max-model-len 4096 --logprobs-mode processed_logprobs --max-logprobs -1 \\
          --weight-transfer-config '{"backend":"nccl"}' --enable-lora --max-lora-rank 32 \\
          --max-loras 6""",
        {"model": "Qwen/Qwen3-4B", "max_model_len": 4096, "logprobs_mode": "processed_logprobs",
         "max_logprobs": 10_000},
    ),
    "ART": (
        """vllm serve Qwen/Qwen2.5-7B-Instruct --return-tokens-as-token-ids \\
          --generation-config vllm --enable-lora --max-loras 2 --enable-auto-tool-choice \\
          --tool-call-parser hermes --enable-sleep-mode --api-key default""",
        {"model": "Qwen/Qwen2.5-7B-Instruct", "return_tokens_as_token_ids": True,
         "generation_config": "vllm", "tool_call_parser": "hermes", "api_key": "default"},
    ),
    "prime-rl": (
        """python -m vllm.entrypoints.openai.api_server --model Qwen/Qwen3-4B --enable-lora \\
          --max-loras 8 --max-cpu-loras 100 --api-server-count 1 --data-parallel-size 2 \\
          --data-parallel-rpc-port 13345 --seed 0 --logprobs-mode processed_logprobs \\
          --enable-scale-out --all2all-backend allgather_reducescatter""",
        {"model": "Qwen/Qwen3-4B", "replicas": 2, "logprobs_mode": "processed_logprobs"},
    ),
}  # fmt: skip

# Each command, with words from the cause of each flag that is refused.
REFUSED_COMMANDS = {
    "Nemotron 3, with a plugin": (
        """vllm serve nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 --trust-remote-code \\
          --tool-call-parser qwen3_coder --reasoning-parser-plugin nano_v3_reasoning_parser.py \\
          --reasoning-parser nano_v3""",
        ["--reasoning-parser-plugin is not supported: no outside code"],
    ),
    "DeepSeek-V3 on two nodes": (
        """python3 -m sglang.launch_server --model-path deepseek-ai/DeepSeek-V3 --tp 16 \\
          --dist-init-addr 192.0.2.1:5000 --nnodes 2 --node-rank 1 --trust-remote-code""",
        ["--nnodes is not supported: one command", "--node-rank is not supported"],
    ),
    "DeepSeek-V3.2": (
        """vllm serve deepseek-ai/DeepSeek-V3.2 -tp 8 --tokenizer-mode deepseek_v32 \\
          --tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3""",
        ["transformers' tokenizer is used", "deepseek_v32 is not one of auto, deepseek_v3,"],
    ),
    "DeepSeek-OCR": (
        """vllm serve deepseek-ai/DeepSeek-OCR --no-enable-prefix-caching \\
          --logits_processors vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor""",
        ["--logits-processors is not supported: no outside code"],
    ),
    "A reranker": (
        "vllm serve BAAI/bge-reranker-v2-m3 --task score",
        ["cross-encoder scoring and transcription are not served"],
    ),
    "Llama, over TLS": (
        "vllm serve meta-llama/Llama-3.1-8B-Instruct --ssl-keyfile key.pem --root-path /llm",
        ["put a proxy in front for TLS", "routes have no prefix"],
    ),
    "TRL, with top-p": (
        "vllm serve Qwen/Qwen3-4B --logprobs-mode processed_logprobs --return-sampling-mask",
        ["--return-sampling-mask is not supported: answers do not have that field"],
    ),
}
