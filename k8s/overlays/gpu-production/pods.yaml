# A worker pod holds one replica: as many GPUs as tensor-parallel-size, and as many pods as replicas.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas
  value: 4
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    limits: {nvidia.com/gpu: 2, cpu: "16", memory: 96Gi}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value:
    limits: {cpu: "4", memory: 16Gi}
