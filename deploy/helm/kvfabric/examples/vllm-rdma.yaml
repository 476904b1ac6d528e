# A fleet with RDMA, a shared cache, tenants and autoscaling.
# Prometheus needs the job in deploy/prometheus/scrape.yaml, with the key `metrics`.
model: meta-llama/Llama-3.3-70B-Instruct
env:
  - name: HF_TOKEN
    valueFrom: {secretKeyRef: {name: hugging-face, key: token}}
secret:
  apiKeys: kvfabric-keys
router:
  processes: 4
  resources:
    requests: {cpu: "6", memory: 4Gi}
prefill:
  gpus: 4
  args: [--tensor-parallel-size, 4]
  resources:
    requests: {memory: 128Gi}
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 16}
decode:
  gpus: 4
  args: [--tensor-parallel-size, 4]
  resources:
    requests: {memory: 128Gi}
  pod:
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  autoscaling: {enabled: true, minReplicas: 2}
cache:
  host: 64GiB
  # A node has eight GPUs.
  service: {workersPerNode: 2}
  volume: {enabled: true, storageClass: shared-nvme, size: 4Ti, budget: 3.5TiB}
rdma:
  enabled: true
  networks: rdma-network
networkPolicy:
  clients:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [gateway, monitoring]}
