# A worker pod holds one replica, so it has as many GPUs as tensor-parallel-size.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas
  value: 2
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas
  value: 2
# One pod more than the most replicas, so that a new replica can start before an old one stops.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas
  value: 5
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    limits: {nvidia.com/gpu: 2, cpu: "16", memory: 96Gi}
# Qwen3-32B takes 31 GiB of each of its two cards, which leaves a 40 GB card no arena. NVIDIA's GPU
# Operator sets this label. GKE has cloud.google.com/gke-accelerator in its place.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/nodeSelector
  value: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value:
    limits: {cpu: "4", memory: 16Gi}
