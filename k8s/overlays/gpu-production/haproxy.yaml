# HAProxy takes the place of Serve's Python proxy, and reaches the ingresses directly.
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
  value: {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
  value: {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
# Streams that are open when HAProxy reloads have this long to finish.
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
  value: {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "660"}
# A large cluster's routes could pass the default of 4 MiB.
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
  value: {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "67108864"}
- op: copy
  from: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env
