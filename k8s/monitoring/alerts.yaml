# Without the Prometheus Operator, what lies under `spec` is a rules file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: polyrank
spec:
  groups:
    - name: polyrank
      rules:
        - alert: PolyrankUnreachable
          expr: absent(polyrank_replicas_ready)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No cluster answers a scrape. The head or the ingress is down, or the key is wrong.
        - alert: PolyrankNoReplica
          expr: max by (model_name) (polyrank_replicas_ready) == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: No replica is ready. Requests wait for --failover-timeout, and then fail.
        - alert: PolyrankControllerDown
          expr: max by (model_name) (polyrank_controller_up) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Placement does not adapt, and new replicas get no requests.
        - alert: PolyrankQueueFull
          expr: sum by (model_name) (rate(polyrank_sequences_total{ending="full"}[5m])) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Queues overflow, so clients may get 429s. Add replicas.
        - alert: PolyrankErrors
          expr: >-
            sum by (model_name) (rate(polyrank_sequences_total{ending="error"}[5m]))
            / sum by (model_name) (rate(polyrank_sequences_total[5m])) > 0.01
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Over 1% of sequences end in an error. The log names each request and its cause.
        - alert: PolyrankFailovers
          expr: sum by (model_name) (increase(polyrank_failovers_total[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: A replica was lost with requests open.
        - alert: PolyrankFallback
          expr: max by (model_name) (polyrank_fallbacks) > 0
          labels: {severity: warning}
          annotations:
            summary: A kernel or the graphs failed the self-test, so a replica is slow. /v1/cluster names them.
        - alert: PolyrankSlowFirstToken
          expr: >-
            histogram_quantile(0.99,
            sum by (model_name, le) (rate(polyrank_time_to_first_token_seconds_bucket[5m]))) > 10
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: One request in a hundred waits over 10 s for its first token.
        - alert: PolyrankAdaptersThrash
          expr: >-
            sum by (model_name) (rate(polyrank_adapter_evictions_total[10m]))
            / sum by (model_name) (rate(polyrank_sequences_total[10m])) > 0.5
          for: 15m
          labels: {severity: info}
          annotations:
            summary: Most requests evict an adapter. Raise --cache-memory, or add replicas.
