apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [podmonitor.yaml, alerts.yaml]
configMapGenerator:
  - name: polyrank-dashboard
    files: [polyrank.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}  # which Grafana's sidecar looks for
