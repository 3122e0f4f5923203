# With Ray's own state in a Redis, worker pods go on serving while the head pod is replaced.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayService
      metadata: {name: polyrank}
      spec:
        rayClusterConfig:
          gcsFaultToleranceOptions:
            redisAddress: redis:6379
            redisPassword:
              valueFrom:
                secretKeyRef: {name: redis, key: password}
