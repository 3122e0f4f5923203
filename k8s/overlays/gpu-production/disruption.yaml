# A node upgrade must leave one worker serving. With a single replica this would block it for ever.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: polyrank
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/instance: polyrank, ray.io/node-type: worker}
