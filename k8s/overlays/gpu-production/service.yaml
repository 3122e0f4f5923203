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
          replicas: "2:4"
          ingresses: 2
        # Polyrank cannot see the GPUs of a pod that is yet to be made. This says that there is room
        # for one, so that an edit of args starts each new replica before it stops an old one.
        deployments:
          - {name: Replica, max_surge_percent: 25}
  rayClusterConfig:
    # Serve asks for a replica's GPUs, and Ray then asks Kubernetes for a pod.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
