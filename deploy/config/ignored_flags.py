"""vLLM's and SGLang's flags that Polyrank does not need, by the reason that the notice gives.

`name` is a switch, `name=` takes a value, `name=?` may take one, and `name=...` takes a list.
"""

IGNORED = {
    "adapters are always served": "enable-lora",
    "adapters of any rank and number share the arena, which --cache-memory sizes": """
        max-device-loras= max-expert-lora-rank= max-lora-cls-labels= max-lora-rank= max-loras=
        max-loras-per-batch= max-prompt-adapter-token= max-prompt-adapters=
    """,
    "--host-cache-memory sizes the host tier": "max-cpu-loras= max-host-loras= max-loaded-loras=",
    "an adapter may target any module, and its own files say how": """
        enable-lora-bias enable-lora-embedding-modules enable-mixed-moe-lora-format
        enable-moe-shared-loras enable-tower-connector-lora experts-shared-outer-loras
        lora-target-modules=...
    """,
    "each adapter has its own vocabulary": "lora-extra-vocab-size=",
    "the tokenizer is always loaded": "skip-tokenizer-init",
    "adapters are evicted by demand": """
        device-lora-eviction-policy= lora-drain-wait-threshold= lora-eviction-policy=
    """,
    "adapters always load beside the steps": "enable-lora-overlap-loading",
    "an adapter that does not match the model is always refused": "lora-strict-loading",
    "--speculation drafts with no draft model, and answers are the same": """
        decoupled-spec-bind-endpoint= decoupled-spec-connect-endpoints= decoupled-spec-rank=
        decrypted-draft-config-file= disable-logprobs-during-spec-decoding
        enable-draft-weights-cpu-backup enable-multi-layer-eagle ngram-prompt-lookup-max=
        ngram-prompt-lookup-min= num-lookahead-slots= num-speculative-tokens=
        per-request-spec-decode-metrics= spec-decoding-acceptance-method= spec-method= spec-model=
        spec-tokens= spec-trace-dir= speculative-accept-threshold-acc=
        speculative-accept-threshold-single= speculative-adaptive speculative-adaptive-config=
        speculative-algorithm= speculative-attention-mode= speculative-config=
        speculative-dflash-block-size= speculative-dfly-block-size=
        speculative-disable-by-batch-size= speculative-disable-mqa-scorer
        speculative-domino-candidate-pool-size= speculative-draft=
        speculative-draft-attention-backend= speculative-draft-kv-cache-dtype=
        speculative-draft-load-format= speculative-draft-model= speculative-draft-model-path=
        speculative-draft-model-quantization= speculative-draft-model-revision=
        speculative-draft-sink-size= speculative-draft-tensor-parallel-size=
        speculative-draft-window-size= speculative-dsa-topk-backend=
        speculative-dspark-align-verify-tokens-to-graph-tier speculative-dspark-block-size=
        speculative-dspark-confidence-sts-path= speculative-dspark-lm-head-dtype=
        speculative-dspark-sps-table-path= speculative-eagle-topk=
        speculative-enable-w4a4-mxfp4-megamoe speculative-max-model-len= speculative-model=
        speculative-model-quantization= speculative-moe-a2a-backend= speculative-moe-runner-backend=
        speculative-ngram-branch-length= speculative-ngram-capacity=
        speculative-ngram-external-corpus-max-tokens= speculative-ngram-external-corpus-path=
        speculative-ngram-external-sam-budget= speculative-ngram-match-type=
        speculative-ngram-max-bfs-breadth= speculative-ngram-max-match-window-size=
        speculative-ngram-max-trie-depth= speculative-ngram-min-bfs-breadth=
        speculative-ngram-min-match-window-size= speculative-num-draft-tokens=
        speculative-num-steps= speculative-token-map= speculative-use-block-verification
        speculative-use-rejection-sampling typical-acceptance-sampler-posterior-alpha=
        typical-acceptance-sampler-posterior-threshold= uno-lora-path=
    """,
    "only adapters are swapped, and the base model's weights stay in place": """
        checkpoint-prepare-on-startup enable-cumem-allocator enable-memory-saver
        enable-nccl-comm-suspend enable-sleep-mode enable-weights-cpu-backup sleep-mode-backend=
        sleep-mode-offload-cudagraph sleep-preserve-parameter-names=... weight-transfer-config=
        weight-version=
    """,
    "a request that needs this feature gets a 400": """
        enable-custom-logit-processor enable-mm-embeds enable-prompt-embeds enable-prompt-token-ids
        enable-response-store enable-return-hidden-states enable-streaming-session
        enable-trace-replay logits-processor-pattern= return-hidden-states-mode=
        sampling-mask-max-tokens= trust-request-chat-template trust-request-mm-kwargs
    """,
    "no flag adds or removes routes": """
        cohere-format= cohere-is-reasoning-model enable-flash-late-interaction enable-offline-docs
        enable-scale-out enable-tokenizer-info-endpoint file-storage-path=
    """,
    "tool calls and thoughts are always read": "enable-auto-tool-choice enable-reasoning",
    "llguidance follows all constraints, and JSON has no free whitespace": """
        constrained-json-disable-any-whitespace constrained-json-max-whitespace-cnt=
        disable-outlines-disk-cache grammar-backend= guided-decoding-backend=
        guided-decoding-disable-any-whitespace guided-decoding-disable-fallback
    """,
    "no code of a model's is ever run": "code-revision= trust-remote-code",
    "a request's own seed decides its draws": "random-seed= seed= use-fp64-gumbel",
    "the fields and headers of an answer are fixed": """
        enable-request-id-headers fingerprint-mode= fingerprint-value=
    """,
    "usage always has it": "enable-cache-report enable-prompt-tokens-details",
    "/metrics is always served, with fixed series and buckets": """
        bucket-e2e-request-latency=... bucket-inter-token-latency=... bucket-time-to-first-token=...
        collect-tokens-histogram cudagraph-metrics custom-histogram-buckets=
        enable-expert-distribution-metrics enable-forward-pass-metrics enable-metrics
        enable-metrics-for-all-schedulers enable-mfu-metrics enable-per-request-metrics
        enable-server-load-tracking export-metrics-to-file export-metrics-to-file-dir=
        extra-metric-labels= forward-pass-metrics-ipc-name= forward-pass-metrics-worker-id=
        generation-tokens-buckets=... kv-cache-metrics kv-cache-metrics-sample=
        prefill-delayer-forward-passes-buckets=... prefill-delayer-wait-seconds-buckets=...
        prompt-tokens-buckets=... show-hidden-metrics-for-version=
        tokenizer-metrics-allowed-custom-labels=... tokenizer-metrics-custom-labels-header=
    """,
    "no traces, profiles or events are written": """
        collect-detailed-traces=... crash-dump-folder= debug-tensor-dump-layers=...
        debug-tensor-dump-output-folder= debug-tensor-dump-prefill-only ec-events-config=
        enable-layerwise-nvtx-marker enable-layerwise-nvtx-tracing enable-nan-detection
        enable-profile-cuda-graph enable-trace expert-balancedness-report-mode=
        expert-distribution-recorder-buffer-size= expert-distribution-recorder-mode=
        jit-monitor-mode= jit-monitor-verbose kv-canary= kv-canary-real-data=
        kv-canary-sweep-interval= kv-events-config= load-publish-endpoint=
        load-snapshot-publish-interval= msprobe-dump-config= otlp-service-name=
        otlp-traces-endpoint= profiler-config= ray-workers-use-nsight show-time-cost trace-modules=
    """,
    "the log has start-up and faults, and each request with --log-requests": """
        aggregate-engine-logging decode-log-interval= disable-access-log-for-endpoints=
        disable-log-stats disable-uvicorn-access-log enable-log-deltas enable-log-outputs
        enable-logging-iteration-details enable-request-time-stats-logging eplb-log-balancedness
        fail-on-environ-validation gc-warning-threshold-secs= log-config-file= log-error-stack
        log-level= log-level-http= log-requests-format= log-requests-level= log-requests-target=...
        log-schedule-decisions logging-config= max-log-len= uvicorn-access-log-exclude-prefixes=...
        uvicorn-log-level=
    """,
    "images come only from --allowed-media-domains and --allowed-local-media-path": """
        allow-local-media-files allow-private-media-hosts
    """,
    "video and audio are not served": """
        asr-max-buffer-seconds= asr-max-concurrent-sessions= video-pruning-method=
        video-pruning-rate=
    """,
    "images are always served, as in transformers; --encoder-cache-memory sizes their cache": """
        disable-chunked-mm-input disable-fast-image-processor disable-mm-preprocessor-cache
        enable-broadcast-mm-inputs-process enable-mm-global-cache enable-multimodal
        enable-multimodal-encoder-data-parallel enable-precise-embedding-interpolation
        enable-prefix-mm-cache enable-shm-tensor-arena enable-token-space-processor
        encoder-cache-size= image-processor-backend= interleave-mm-strings keep-mm-feature-on-device
        mm-attention-backend= mm-device-do-normalize mm-enable-dp-encoder mm-encoder-attn-backend=
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode=
        mm-feature-transport= mm-global-cache-backend= mm-hasher-algorithm= mm-io-worker-num=
        mm-ipc-gpu-memory-gb= mm-max-concurrent-calls= mm-per-request-timeout=
        mm-preprocess-cache-size-mb= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= mm-processor-worker-num= mm-shm-cache-buffer-name=
        mm-shm-cache-max-object-size-mb= mm-tensor-ipc= skip-mm-profiling trust-mm-content-hashes
    """,
    "each replica runs the encoder, prefill and decode itself": """
        disaggregation-bootstrap-port= disaggregation-decode-allocation-policy=
        disaggregation-decode-dp= disaggregation-decode-enable-offload-kvcache
        disaggregation-decode-enable-radix-cache disaggregation-decode-extra-slots=
        disaggregation-decode-first-token-stream= disaggregation-decode-host-receive-threshold=
        disaggregation-decode-polling-interval= disaggregation-decode-radix-cache-prompt-only
        disaggregation-decode-retraction-backup= disaggregation-decode-tp=
        disaggregation-enable-kv-checksum disaggregation-ib-device=
        disaggregation-max-top-logprobs-num= disaggregation-prefill-pp=
        disaggregation-transfer-backend= ec-manager-config= enable-adaptive-dispatch-to-encoder
        enable-pdmux encoder-bootstrap-port= encoder-transfer-backend= max-async-kv-loads-per-step=
        max-num-inflight-kv-loads= mooncake-ib-device= num-reserved-decode-tokens=
        optimistic-prefill-attempts= pdmux-config-path= sm-group-num=
    """,
    "recurrent state is always kept in float32": """
        enable-int8-mamba-checkpoint enable-mamba-cache-stochastic-rounding int8-mamba-ckpt-size=
        mamba-cache-dtype= mamba-cache-philox-rounds= mamba-ssm-cache-dtype= mamba-ssm-dtype=
    """,
    "a page holds 16 tokens": "block-size= c128-page-size= page-size=",
    "a preempted sequence is computed again": "preemption-mode= retraction-policy= swap-space=",
    "weights and KV are never offloaded": """
        cpu-offload-gb= cpu-offload-params=... disable-hicache-numa-detect enable-flexkv
        enable-hi-engram enable-hicache enable-hierarchical-cache enable-linker-mla-dedup
        enable-lmcache enable-paged-experts enable-unified-cache-external-linker engram-config=
        flexkv-config-file= hi-engram-config= hicache-host-memory-fraction=
        hicache-host-memory-mode= hicache-io-backend= hicache-mem-layout= hicache-ratio=
        hicache-size= hicache-storage-backend= hicache-storage-backend-extra-config=
        hicache-storage-head-partition= hicache-storage-key-scheme= hicache-storage-layer-partition=
        hicache-storage-prefetch-policy= hicache-storage-prefetch-retry-max-attempts=
        hicache-storage-prefetch-retry-poll-interval= hicache-write-policy=
        hierarchical-sparse-attention-extra-config= hisparse-config= kt-cpuinfer=
        kt-max-deferred-experts-per-token= kt-method= kt-num-gpu-experts= kt-threadpool-count=
        kv-offloading-backend= kv-offloading-size= lmcache-config-file= offload-backend=
        offload-group-size= offload-mode= offload-num-in-group= offload-params=...
        offload-prefetch-step= paged-experts-enable-disk paged-experts-host-memory-gb=
        paged-experts-num-resident= ple-offload-backend= ple-offload-dir= ple-offload-embedding
        unified-cache-external-linker-backend= unified-cache-external-linker-config=
    """,
    "Ray starts the ranks and connects them": """
        cpu-distributed-timeout-seconds= data-parallel-backend=
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port=
        data-parallel-supervisor-port= dist-init-addr= dist-timeout= distributed-executor-backend=
        distributed-timeout-seconds= dp-supervisor-probe-failure-threshold=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= enable-p2p-check
        engine-use-ray master-port= nccl-init-addr= nccl-port= numa-bind numa-bind-cpus=...
        numa-bind-nodes=... numa-node=... use-ray worker-use-ray
    """,
    "a replica that fails is replaced, and --step-timeout bounds a step": """
        enable-fault-tolerance fault-tolerance-config= soft-watchdog-timeout= watchdog-config=
    """,
    "--routing chooses among the replicas": "load-balance-method= prefill-round-robin-balance",
    "the device decides the kernels and the CUDA graphs": """
        allow-deprecated-quantization attention-backend= attention-config= bf16-gemm-backend=
        boundary-reduction= compilation-config= context-bucket= cuda-graph-backend-decode=
        cuda-graph-backend-prefill= cuda-graph-bs=... cuda-graph-bs-decode=...
        cuda-graph-bs-prefill=... cuda-graph-config= cuda-graph-max-bs= cuda-graph-max-bs-decode=
        cuda-graph-max-bs-prefill= cuda-graph-max-seq-len-prefill= cuda-graph-persistence=
        cuda-graph-persistence-config= cuda-graph-prefill-max-context= cuda-graph-sizes=...
        cudagraph-capture-sizes=... debug-cuda-graph decode-attention-backend=
        disable-aiter-allreduce-fusion-in-decode disable-aiter-allreduce-fusion-in-prefill
        disable-cascade-attn disable-cuda-graph-padding disable-custom-all-reduce
        disable-decode-cuda-graph disable-flashinfer disable-flashinfer-autotune
        disable-flashinfer-cutlass-moe-fp4-allgather disable-flashinfer-sampling disable-mla
        disable-piecewise-cuda-graph disable-prefill-cuda-graph disable-shared-experts-fusion
        dllm-fdfo ds-channel-config-path= ds-heavy-channel-num= ds-heavy-channel-type=
        ds-heavy-token-num= ds-sparse-decode-threshold= dsa-decode-backend=
        dsa-paged-mqa-logits-backend= dsa-prefill-backend= dsa-topk-backend= dsa-triton-union=
        dsv4-attn-backend= dsv4-prefill-backend= elastic-ep-reuse-cuda-graph
        enable-aiter-allreduce-fusion enable-amd-monokernel enable-cudagraph-gc
        enable-deepseek-v4-fp4-indexer enable-dsa-fp4-indexer enable-dsa-fused-indexer
        enable-flashindexer enable-flashinfer-allreduce-fusion enable-flashinfer-autotune
        enable-flashinfer-cutlass-moe enable-flashinfer-mla enable-flashinfer-trtllm-moe
        enable-flashmla enable-flashmla-prefill-token-packing enable-fp4-indexer
        enable-fused-moe-sum-all-reduce enable-fused-qk-norm-rope enable-lean-attention
        enable-linear-replayssm enable-linear-replayssm-spec enable-megamoe-for-layernorm-sp
        enable-mscclpp enable-nccl-nvls enable-nvidia-megakernel enable-piecewise-cuda-graph
        enable-quant-communications enable-rocm-allreduce-fusion enable-symm-mem enable-tf32-matmul
        enable-torch-compile enable-torch-compile-debug-mode enable-torch-symm-mem
        enable-triton-kernel-moe enable-w4a4-mxfp4-megamoe
        enforce-disable-flashinfer-allreduce-fusion enforce-shared-experts-fusion
        flashinfer-a2a-dispatch-type= flashinfer-allreduce-fusion-backend=
        flashinfer-autotune-skip-ops=... flashinfer-mla-disable-ragged
        flashinfer-mxfp4-moe-precision= fp4-gemm-backend= fp8-gemm-backend= gdn-prefill-backend=
        indexer-kv-cache-dtype= ir-op-priority= kda-decode-backend= kda-prefill-backend=
        kernel-config= linear-attn-backend= linear-attn-decode-backend= linear-attn-prefill-backend=
        linear-attn-verify-backend= linear-backend= linear-replayssm-cache-len= lora-backend=
        lora-split-k-reduction= lora-use-virtual-experts mamba-backend= mamba-prefill-backend=
        mamba-ssu-algorithm= max-context-len-to-capture= max-cudagraph-capture-size=
        max-lora-chunk-size= max-seq-len-to-capture= mlx-enable-sampling moe-ascend-ops-config=
        moe-backend= moe-runner-backend= monokernel nsa-decode-backend= nsa-prefill-backend=
        optimization-level= performance-mode= piecewise-cuda-graph-compiler=
        piecewise-cuda-graph-max-tokens= piecewise-cuda-graph-tokens=... pre-warm-nccl
        prefill-attention-backend= prefill-kv-cache-dequant-dtype= qsa-indexer-dtype=
        replayssm-buffer-len= sampling-backend= sparse-indexer-topk-backend= specialize-active-lora
        torch-compile-max-bs= triton-attention-num-kv-splits= triton-attention-reduce-in-fp32
        triton-attention-split-tile-size= use-replayssm
    """,
    "every layer is split among a replica's ranks by --tensor-parallel-size": """
        all2all-backend= all2all-timeout-seconds= attention-context-parallel-size=
        attention-data-parallel-size= attn-cp-size= attn-dp-size= cp-kv-cache-interleave-size=
        cp-kv-layout= cp-strategy= dbo-decode-token-threshold= dbo-prefill-token-threshold=
        dbo-schedule= dcp-comm-backend= dcp-kv-cache-interleave-size= dcp-q-replicate
        dcp-replicate-q-proj dcp-size= decode-context-parallel-size= deepep-config=
        deepep-dispatcher-output-dtype= deepep-mode= deepep-v2-mode= dense-dwdp-size=
        disable-attn-tp-gather disable-nccl-for-dp-synchronization dp-sync-interval= dwdp-size=
        elastic-ep-backend= elastic-ep-initial-size= elastic-ep-max-dp-size=
        elastic-ep-retiree-lifecycle= elastic-ep-scale-timeout= enable-attn-tp-input-scattered
        enable-batch-sharded-sampling enable-cp-decode-attn-tp enable-dbo enable-deepep-moe
        enable-dense-mlp-attn-tp enable-dp-attention enable-dp-attention-local-control-broadcast
        enable-dp-lm-head enable-dsa-cache-layer-split enable-elastic-ep
        enable-elastic-expert-backup enable-ep-moe enable-ep-weight-filter enable-eplb
        enable-expert-parallel enable-hc-sp enable-kv-cache-sharding enable-layernorm-sp
        enable-nsa-prefill-context-parallel enable-prefill-cp enable-scattered-sconv
        enable-shared-experts-attn-tp enable-single-batch-overlap enable-tp-lm-head-all-to-all
        enable-two-batch-overlap enable-waterfill ep= ep-dispatch-algorithm=
        ep-num-redundant-experts= ep-size= eplb-algorithm= eplb-config=
        eplb-min-rebalancing-utilization-threshold= eplb-rebalance-layers-per-chunk=
        eplb-rebalance-num-iterations= eplb-step-interval= eplb-window-size= expert-parallel-size=
        expert-placement-strategy= fuseep-mode= init-expert-location= kda-dwdp-size=
        layernorm-sp-min-tokens= lm-head-vp-size= max-ep-size= max-micro-batch-size=
        moe-a2a-backend= moe-data-parallel-size= moe-dense-tp-size= moe-dp-size=
        nsa-prefill-cp-mode= num-redundant-experts= pp-async-batch-depth= pp-max-micro-batch-size=
        pp-microbatch-min-tokens= shared-experts-dwdp-size= shared-experts-tp-size=
        tbo-token-distribution-threshold= ubatch-size=
    """,
    "prompts always run in chunks, within --max-num-batched-tokens": """
        enable-chunked-prefill enable-dynamic-chunking enable-mixed-chunk
        long-prefill-token-threshold= long-prefill-token-threshold-adaptive
        max-long-partial-prefills= max-num-partial-prefills= max-num-scheduled-tokens=
        max-prefill-tokens=
    """,
    "a GPU's steps always overlap": """
        async-scheduling async-scheduling-depth= disable-async-output-proc disable-overlap-schedule
    """,
    "KV, state and the prefix cache share the arena, which --cache-memory sizes": """
        disable-chunked-prefix-cache disable-hybrid-kv-cache-manager disable-hybrid-swa-memory
        enable-decoder-swa-bounded-replay enable-encoder-swa-bounded-replay
        enable-extensible-kv-cache enable-mamba-shared-prefix-checkpoint enable-page-major-kv-layout
        enable-session-radix-cache enable-unified-memory hybrid-cache-checkpoints-level=
        hybrid-kvcache-ratio=? mamba-block-size= mamba-cache-mode= mamba-full-memory-ratio=
        mamba-max-states-per-path= mamba-radix-cache-strategy= mamba-scheduler-strategy=
        mamba-track-interval= max-mamba-cache-size= max-total-tokens= num-gpu-blocks-override=
        prefill-only-disable-kv-cache prefix-cache-retention-interval= prefix-caching-hash-algo=
        prefix-match-unit= radix-cache-backend= radix-eviction-policy= radix-eviction-policy-config=
        strip-thinking-cache swa-bounded-replay swa-full-tokens-ratio= swa-prefix-tails=
        use-v2-block-manager
    """,
    "adapters take turns, by priority, within --max-num-seqs and --max-queued-requests": """
        abort-on-priority-when-disabled cache-aware-admission-threshold=
        cache-aware-admission-window= disable-priority-preemption enable-prefill-delayer
        enable-prefill-hold enable-uniboost-gamma-ada max-num-active-seqs= max-num-queued-tokens=
        max-running-requests-cap= min-free-slots-delay= num-continuous-decode-steps=
        num-scheduler-steps= prefill-decode-interval= prefill-decode-interval-min-bs=
        prefill-delayer-fill-ratio= prefill-delayer-kv-high-watermark= prefill-delayer-max-delay-ms=
        prefill-delayer-max-delay-passes= prefill-delayer-mode= prefill-delayer-queue-min-ratio=
        prefill-delayer-stall-ticks= prefill-delayer-token-usage-low-watermark=
        prefill-delayer-ttft-ticks= prefill-hold-max-wait= prefill-hold-ttft-weight=
        prefill-max-requests= prefill-schedule-interval= priority-scheduling-preemption-threshold=
        schedule-conservativeness= schedule-low-priority-values-first schedule-policy=
        scheduler-delay-factor= scheduler-recv-interval= scheduler-reserve-full-isl
        shortest-prefill-aging-factor= sleep-on-idle uniboost-gamma= watermark=
    """,
    "there is one way to load weights and to warm up": """
        engine-info-bootstrap-port= ignore-patterns=... max-parallel-loading-workers=
        model-loader-extra-config= model-share-config= modelexpress-config= pt-load-map-location=
        release-weight-page-cache remote-instance-weight-loader-backend=
        remote-instance-weight-loader-seed-instance-ip=
        remote-instance-weight-loader-seed-instance-service-port=
        remote-instance-weight-loader-send-weights-group-ports=
        remote-instance-weight-loader-start-seed-via-transfer-engine safetensors-load-strategy=
        safetensors-prefetch-block-size= safetensors-prefetch-num-threads= shuffle-safetensors-files
        skip-server-warmup startup-weight-load-mode= use-tqdm-on-load warmups= weight-cache-mode=
        weight-cache-socket= weight-cache-timeout= weight-cache-transport=
        weight-loader-disable-mmap weight-loader-drop-cache-after-load
        weight-loader-prefetch-checkpoints weight-loader-prefetch-num-threads=
    """,
    "--ingresses sets how many processes tokenize and answer HTTP, and they need no tuning": """
        batch-notify-size= detokenizer-worker-num= disable-frontend-multiprocessing
        disable-tokenizer-batch-decode dynamic-batch-tokenizer-batch-size=
        dynamic-batch-tokenizer-batch-timeout= enable-dynamic-batch-tokenizer
        enable-http-worker-reuseport enable-tokenizer-batch-encode endpoint-plugin-stop-timeout=
        gc-freeze-on-idle-secs= gc-threshold=... grpc-response-timeout-secs=
        http2-initial-connection-window-size= http2-max-concurrent-streams=
        multi-step-stream-outputs renderer-num-workers= sse-keep-alive-interval= stream-interval=
        tokenizer-backend= tokenizer-pool-extra-config= tokenizer-pool-size= tokenizer-pool-type=
        tokenizer-worker-num=
    """,
}
