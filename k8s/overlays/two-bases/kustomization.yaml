apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../gpu-production]
patches:
  - path: service.yaml
  # One pod more than the most replicas of both services.
  - target: {kind: RayService}
    patch: |
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 7}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 4}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 4}
  # The budget cannot tell the services' pods apart, so it lets one pod go at a time.
  - target: {kind: PodDisruptionBudget}
    patch: |
      - {op: remove, path: /spec/minAvailable}
      - {op: add, path: /spec/maxUnavailable, value: 1}
