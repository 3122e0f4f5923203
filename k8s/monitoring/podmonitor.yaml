apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: polyrank
spec:
  # Any pod answers for its whole cluster, so one of each is enough.
  selector:
    matchLabels: {app.kubernetes.io/part-of: polyrank, ray.io/node-type: head}
  podMetricsEndpoints:
    - port: serve
      interval: 15s
      authorization:
        credentials: {name: polyrank-keys, key: scrape}  # one of the keys in `api`
