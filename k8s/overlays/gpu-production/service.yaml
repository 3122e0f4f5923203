apiVersion: ray.io/v1
kind: RayService
metadata:
  name: polyrank
spec:
  serveConfigV2: |
    applications:
      - name: polyrank
        import_path: polyrank:build_app
        args:
          model: Qwen/Qwen3-32B
          device: cuda
          tensor-parallel-size: 2
          replicas: "1:4"
          ingresses: 2
  rayClusterConfig:
    # Serve asks for a replica's GPUs, and Ray then asks Kubernetes for a pod.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
