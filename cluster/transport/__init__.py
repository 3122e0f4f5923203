"""The sockets that carry requests and outputs between an ingress and the replicas."""
