apiVersion: ray.io/v1
kind: RayService
metadata:
  name: polyrank
spec:
  serveConfigV2: ""  # each overlay gives its own
  # After an upgrade, the old cluster has this long to finish its streams.
  rayClusterDeletionDelaySeconds: 660
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # so that no rank runs here
      template:
        metadata: &metadata
          labels: {app.kubernetes.io/part-of: polyrank}
        spec:
          terminationGracePeriodSeconds: &grace 660  # a replica drains for up to ten minutes
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: polyrank
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              # Any node may be the one that reads the settings, so all get the same.
              env: &env
                - {name: POLYRANK_STATE_DIR, value: /data/state}
                - {name: HF_HOME, value: /data/models}
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "630"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: &secrets
                - secretRef: {name: polyrank}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 6Gi}
                requests: {cpu: 500m, memory: 4Gi}
              volumeMounts:
                - &data-mount {name: data, mountPath: /data}
          volumes:
            - &data {name: data, persistentVolumeClaim: {claimName: polyrank-data}}
    workerGroupSpecs:
      - groupName: ranks
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        template:
          metadata: *metadata
          spec:
            securityContext: *pod-security
            terminationGracePeriodSeconds: *grace
            containers:
              - name: worker
                image: polyrank
                securityContext: *container-security
                env: *env
                envFrom: *secrets
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: "2", memory: 6Gi}
                  requests: {cpu: "1", memory: 4Gi}
                volumeMounts:
                  - *data-mount
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - *data
              # For NCCL and Ray's object store. A container's own is 64 MiB.
              - {name: shared-memory, emptyDir: {medium: Memory}}
