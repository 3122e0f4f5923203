apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: polyrank
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: polyrank}
  policyTypes: [Ingress]
  ingress:
    # Ray, NCCL and the replicas choose their ports as they start.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: polyrank}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
      ports: [{port: 8265}, {port: 8000}]
    # Clients, a gateway and Prometheus: this namespace, and those with the label.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {polyrank-client: "true"}
      ports: [{port: 8000}]
