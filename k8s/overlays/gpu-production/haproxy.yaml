# HAProxy takes the place of Serve's Python proxy, and reaches the ingresses directly.
- op: add
  path: &head /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
  value: &haproxy {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
- op: add
  path: &workers /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: *haproxy
- op: add
  path: *head
  value: &optimized {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
- {op: add, path: *workers, value: *optimized}
# Streams that are open when HAProxy reloads have this long to finish.
- op: add
  path: *head
  value: &hard-stop {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "660"}
- {op: add, path: *workers, value: *hard-stop}
# A large cluster's routes could pass the default of 4 MiB.
- op: add
  path: *head
  value: &message-length {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "67108864"}
- {op: add, path: *workers, value: *message-length}
