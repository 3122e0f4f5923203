apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: polyrank
resources:
  - ../../base
  - disruption.yaml
components:
  # - ../../monitoring           # needs the Prometheus Operator
  # - ../../gcs-fault-tolerance  # needs a Redis
images:
  - {name: polyrank, newName: registry.example.com/polyrank, newTag: "0.1.0"}
patches:
  - path: service.yaml
  - path: pods.yaml
    target: {kind: RayService}
  - path: haproxy.yaml
    target: {kind: RayService}
