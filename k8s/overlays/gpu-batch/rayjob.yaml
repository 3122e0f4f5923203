apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: polyrank-batch
spec:
  entrypoint: >-
    polyrank batch Qwen/Qwen3-32B --device cuda --tensor-parallel-size 2 --replicas 4
    -i /data/requests.jsonl -o /data/answers.jsonl
  backoffLimit: 3  # each try goes on from the rows that are written
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata:
      labels: {app.kubernetes.io/part-of: polyrank}  # to pass the network policy
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: polyrank
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: 500m, memory: 1Gi}
