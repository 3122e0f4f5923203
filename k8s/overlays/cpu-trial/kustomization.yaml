# A small model on a cluster of one node, such as kind or minikube.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: polyrank
resources: [../../base]
images:
  - {name: polyrank, newTag: "0.1.0"}
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayService
      metadata: {name: polyrank}
      spec:
        serveConfigV2: |
          applications:
            - name: polyrank
              import_path: polyrank:build_app
              args:
                model: HuggingFaceTB/SmolLM2-135M-Instruct
                device: cpu
                cache-memory: 1GiB
  - patch: |
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: polyrank-data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
