"""vLLM's and SGLang's flags that end the start, by the cause that the error gives.

Ignoring one would change answers, or who can reach the server. The notation is that of
`ignored_flags.py`, and `name=a|b` lists the values that are accepted because they change nothing.
"""

REFUSED = {
    "put a proxy in front for TLS": """
        enable-ssl-refresh ssl-ca-certs= ssl-cert-reqs=0 ssl-certfile= ssl-ciphers= ssl-keyfile=
        ssl-keyfile-password=
    """,
    "the server listens for HTTP/1.1 at --host and --port only": """
        enable-http2 gated-launch-port= grpc grpc-mode grpc-port= sidecar= sidecar-args= uds=
    """,
    "routes have no prefix; have the proxy strip it": "fastapi-root-path= root-path=",
    "every route is served, within fixed limits; restrict them in a proxy": """
        disable-fastapi-docs h11-max-header-count=256 h11-max-incomplete-event-size=4194304
        max-tokenize-tokens= tokens-only
    """,
    "CORS has one setting, --allowed-origins": """
        allow-credentials allowed-headers=... allowed-methods=...
    """,
    "the limits on fetching an image are fixed": "media-url-max-file-size-mb=64 media-url-timeout=",
    "set HF_TOKEN": "hf-token=?",
    "files are not compared with checksums; name a commit with --revision": "model-checksum=?",
    "no outside code runs in the server": """
        custom-sigquit-handler= custom-weight-loader=... forward-hooks= io-processor-plugin=
        logits-processors=... middleware=... model-class-overrides= scheduler-cls= tool-server=
        worker-cls=auto worker-extension-cls=
    """,
    "no outside code runs in the server; leave out the parser's flags, to use a built-in one": """
        reasoning-parser-plugin= tool-parser-plugin=
    """,
    "one command serves all nodes: start a Ray cluster, and give --address": """
        data-parallel-address=127.0.0.1|localhost data-parallel-external-lb data-parallel-hybrid-lb
        data-parallel-multi-port-external-lb data-parallel-rank= data-parallel-size-local=
        data-parallel-start-rank=0 elastic-ep-join-mode= elastic-ep-join-rank-offset= headless
        headless-client-handshake-address= master-addr=127.0.0.1|localhost nnodes=1 node-rank=0
    """,
    "choose GPUs with CUDA_VISIBLE_DEVICES": "base-gpu-id=0 device-ids= gpu-id-step=1",
    "use tensor parallelism": """
        pipeline-parallel-size=1 pp=1 pp-size=1 prefill-context-parallel-size=1
    """,
    "each replica runs the encoder, prefill and decode itself": """
        decoupled-spec-role=null disaggregation-mode=null ec-transfer-config= enable-pd-role-switch
        encoder-only encoder-register-urls=... encoder-urls=... kv-transfer-config= mm-encoder-only
        mm-tensor-refs-config= pdlb-url=
    """,
    "weights come from the model's safetensors files": """
        checkpoint-engine-wait-weights-before-ready kt-weight-path=
        load-format=auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer
    """,
    "the model's own config.json is used; edit it with --hf-overrides": """
        config-format=auto|hf decrypted-config-file= disable-sliding-window hf-config-path=
        model-config-parser=auto|hf
    """,
    "the model's or the adapter's own tokenizer is used": """
        tokenizer= tokenizer-path= tokenizer-revision=
    """,
    "transformers' tokenizer is used": "tokenizer-mode=auto|hf",
    "the model runs as it does in transformers": """
        additional-config= debug-tensor-dump-inject= debug-tensor-dump-input-file= diffusion-config=
        dllm-algorithm= dllm-algorithm-config= enable-double-sparsity enable-hisparse
        inkling2-loop-num-passes= inkling2-loop-share-cache inkling2-tool-call-author-name-mode=
        kv-sharing-fast-prefill model-impl=auto|vllm|sglang|transformers model-type=auto|llm
        override-neuron-config= training-free-loop=
    """,
    "--quantization and --kv-cache-dtype are the only ways to quantize": """
        calculate-kv-scales kv-cache-dtype-skip-layers=... modelopt-checkpoint-restore-path=
        modelopt-checkpoint-save-path= modelopt-export-path= modelopt-quant= quantization-config=
        quantization-param-path= quantize-and-serve rl-quant-profile= torchao-config=
    """,
    "--dtype decides the type of all weights and adapters": """
        enable-fp32-lm-head lora-dtype=auto override-attention-dtype=
    """,
    "a request names its adapter, which must be LoRA as PEFT runs it": """
        default-mm-loras= enable-prompt-adapter long-lora-scaling-factors=... prompt-adapters=...
        qlora-adapter-name-or-path=
    """,
    "the chat template alone lays out a prompt; give another with --chat-template": """
        anthropic-disabled-thinking-effort=auto chat-template-content-format=auto|openai
        completion-template= exclude-tools-when-tool-choice-none hf-chat-template-name=default
        reasoning-effort-map= response-role=assistant
    """,
    "a prompt that is too long gets a 400, and is never cut unasked": "allow-auto-truncate",
    "only a request's own fields restrict its tokens": """
        constrained-json-whitespace-pattern= enable-strict-thinking
        guided-decoding-disable-additional-properties tool-strict-level=auto
    """,
    "give --override-generation-config with suppress_tokens": "masked-token-ids=...",
    "text is not watermarked": "enable-watermark watermark-algorithm= watermark-config=",
    "rounding may depend on what else is in the batch": """
        enable-deterministic-inference rl-on-policy-target=
    """,
    "answers do not have that field": """
        aux-output-config= enable-prefill-weight-versions enable-return-aux-hidden-states
        enable-return-indexer-topk enable-return-routed-experts
        return-aux-hidden-state-layer-ids=... return-input-ids return-output-ids
        return-sampling-mask
    """,
    "a stream has usage if its request sets stream_options.include_usage": """
        enable-force-include-usage stream-response-default-include-usage
    """,
    "each event of /generate has the whole text so far": """
        incremental-streaming-output stream-output
    """,
    "cross-encoder scoring is not served": "enable-mis multi-item-scoring-delimiter=",
    "give --allow-priority; on /v1 routes lower then goes first, as in vLLM": """
        default-priority-value= enable-priority-scheduling
    """,
    "the model's files are never deleted": "delete-ckpt-after-loading",
}
