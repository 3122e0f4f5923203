apiVersion: ray.io/v1
kind: RayService
metadata:
  name: polyrank
  namespace: polyrank
spec:
  # Each base model is an application, with its own prefix, state dir and keys.
  serveConfigV2: |
    applications:
      - name: qwen
        route_prefix: /qwen
        import_path: polyrank:build_app
        args:
          model: Qwen/Qwen3-32B
          device: cuda
          tensor-parallel-size: 2
          replicas: "2:4"
          state-dir: /data/state-qwen
          api-key-file: /keys/qwen-api
          admin-key-file: /keys/qwen-admin
        deployments:
          - {name: Replica, max_surge_percent: 25}
      - name: gemma
        route_prefix: /gemma
        import_path: polyrank:build_app
        args:
          model: google/gemma-3-27b-it
          device: cuda
          tensor-parallel-size: 2
          replicas: 2
          state-dir: /data/state-gemma
          api-key-file: /keys/gemma-api
          admin-key-file: /keys/gemma-admin
        deployments:
          - {name: Replica, max_surge_percent: 25}
