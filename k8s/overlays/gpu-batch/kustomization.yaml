# A batch job on a cluster of its own, which is shaped like the production one and has its adapters.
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
patches:
  # The service is only copied from, and is left out of the result.
  - patch: |
      apiVersion: ray.io/v1
      kind: RayService
      metadata:
        name: polyrank
        annotations: {config.kubernetes.io/local-config: "true"}
