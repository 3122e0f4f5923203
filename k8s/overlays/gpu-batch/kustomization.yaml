# A batch job on a cluster of its own, shaped like production's and on its storage. Apply that first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: polyrank
resources: [../gpu-production, rayjob.yaml]
replacements:
  - source: {kind: RayService, fieldPath: spec.rayClusterConfig}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
        options: {create: true}
  - source: {kind: RayService, fieldPath: spec.rayClusterConfig.headGroupSpec.template.spec.containers.0.image}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.submitterPodTemplate.spec.containers.0.image]
  # So that the job's workers do not count towards the service's disruption budget.
  - source: {kind: RayJob, fieldPath: metadata.name}
    targets:
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.workerGroupSpecs.0.template.metadata.labels.[app.kubernetes.io/instance]
patches:
  # Production's own objects are left out of the result, so that deleting this job keeps them.
  - target: {name: polyrank|polyrank-data|polyrank-dashboard}
    patch: |
      apiVersion: v1
      kind: Any
      metadata:
        name: any
        annotations: {config.kubernetes.io/local-config: "true"}
