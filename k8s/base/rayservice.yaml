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
        metadata:
          labels: {app.kubernetes.io/part-of: polyrank}
          # The cluster goes down with its head, so node autoscalers must not move it.
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          terminationGracePeriodSeconds: 60
          # A Service named polyrank would set POLYRANK_PORT to a URL.
          enableServiceLinks: false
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
              env:
                # Any node may be the one that reads the settings, so all get these.
                - &state {name: POLYRANK_STATE_DIR, value: /data/state}
                - &api-keys {name: POLYRANK_API_KEY_FILE, value: /keys/api}
                - &admin-keys {name: POLYRANK_ADMIN_KEY_FILE, value: /keys/admin}
                - &models {name: HF_HOME, value: /data/models}
                - &kernels {name: TRITON_CACHE_DIR, value: /data/triton}
                - &no-reports {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # A head never goes idle, so it waits this out in full before a new one can start.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "30"}
              envFrom: &secrets
                - secretRef: {name: polyrank, optional: true}  # HF_TOKEN, or a bucket's credentials
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 6Gi}
                requests: {cpu: 500m, memory: 4Gi}
              volumeMounts:
                - &data-mount {name: data, mountPath: /data}
                - &keys-mount {name: keys, mountPath: /keys, readOnly: true}
          volumes:
            - &data {name: data, persistentVolumeClaim: {claimName: polyrank-data}}
            - &keys {name: keys, secret: {secretName: polyrank-keys, defaultMode: 0440}}
    workerGroupSpecs:
      - groupName: ranks
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: polyrank, app.kubernetes.io/instance: polyrank}
          spec:
            securityContext: *pod-security
            terminationGracePeriodSeconds: 1530
            enableServiceLinks: false
            containers:
              - name: worker
                image: polyrank
                securityContext: *container-security
                env:
                  - *state
                  - *api-keys
                  - *admin-keys
                  - *models
                  - *kernels
                  - *no-reports
                  # Serve stops a replica 600 s before this ends, replaced or not, so that its
                  # streams can finish. The other 900 s are for a new pod to load the model.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "1500"}
                envFrom: *secrets
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: "2", memory: 6Gi}
                  requests: {cpu: "1", memory: 4Gi}
                volumeMounts:
                  - *data-mount
                  - *keys-mount
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - *data
              - *keys
              # For NCCL and Ray's object store. A container's own is 64 MiB.
              - {name: shared-memory, emptyDir: {medium: Memory}}
