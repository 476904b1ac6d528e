# Both pools on one node of eight GPUs, which read each other's KV over NVLink.
model: Qwen/Qwen3-32B
nvlink:
  enabled: true
prefill:
  replicas: 4
  pod: &one-node
    nodeSelector: {kubernetes.io/hostname: gpu-node}
decode:
  replicas: 4
  pod: *one-node
cache:
  service: {workersPerNode: 8}
# No GPU is spare.
workers:
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
