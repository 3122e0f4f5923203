# The state dir, and the caches of models and kernels. Every pod mounts it, and it outlives the clusters.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: polyrank-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
