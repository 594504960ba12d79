# Grafana cannot federate, so keywell keeps a rotating token in SSM. The workload's AWS role may
# read that one parameter, so it still starts from its Kubernetes token alone.
version: 1
name: monitoring
identities:
  reporter:
    serviceAccount: monitoring/reporter
    grafana:
      role: Viewer
      rotateEvery: 7d
    aws: {}
