# A Hugging Face name, or a folder that `volumes` puts into every pod. It is required.
model: ""
# vllm, or builtin for trying things out.
engine: vllm

# Build it from deploy/Dockerfile, and push it to your registry.
image:
  repository: kvfabric
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

secret:
  # A Secret of yours with the key `secret`. Without one, the chart makes one and keeps it, even
  # after an uninstall. Tools that only run `helm template` cannot keep it, and so need this.
  existing: ""
  # A Secret with the key `keys.toml`. Without one, whoever reaches the router may send prompts.
  apiKeys: ""

# Every pod gets these, in Kubernetes' own forms. HF_TOKEN and any KVFABRIC_* variable go into `env`.
env: []
volumes: []
volumeMounts: []

router:
  replicas: 2
  # Give each of these a core.
  processes: 1
  # Use "::" in a cluster that has only IPv6.
  host: 0.0.0.0
  # More flags for `kvfabric router`.
  args: []
  serviceType: ClusterIP
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # This is the container's. The pod's goes into `pod`.
  securityContext: {}
  # These are merged into the pod's spec: a nodeSelector, tolerations, affinity and the like.
  pod: {}

prefill:
  replicas: 1
  gpus: 1
  # More flags for `vllm serve`, or for `kvfabric worker`.
  args: []
  resources: {}
  securityContext: {}
  pod: {}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # The prompt tokens that may wait for each pod.
    target: 20000

decode:
  replicas: 1
  gpus: 1
  args: []
  resources: {}
  securityContext: {}
  pod: {}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # The requests that each pod should have.
    target: 48

workers:
  # A worker opens up to 15 of these for each of its ranks.
  firstDataPort: 9000
  lastDataPort: 9199
  # A pod that has not loaded its model by then is started again.
  startupSeconds: 1800
  # A rollout starts a new pod before it drains an old one, and so needs a spare GPU.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

cache:
  # The cache in host memory, for each worker.
  host: 1GiB
  # One cache on each node, which its workers share and which outlives them. It needs hostPath
  # volumes. Without it each worker has its own, so leave room for `host` in the pools' resources.
  service:
    enabled: true
    # A node's cache has `host` for this many workers, however many it has.
    workersPerNode: 1
    # Its pod stays Pending, and takes nothing, until its node has a worker. With false it starts on
    # every node that the pools may use, as `helm --wait` needs where some of those have no worker.
    waitsForWorkers: true
    # The default is image.tag. Name one, and a new image for the workers leaves the cache running.
    imageTag: ""
    # By default it requests the memory that it fills, and has no limit.
    resources: {}
    # These go over what it takes from `decode`.
    securityContext: {}
    pod: {}
  # One volume that all nodes share, so its class must offer ReadWriteMany.
  volume:
    enabled: false
    existingClaim: ""
    storageClass: ""
    size: 500Gi
    # The cache keeps within this. Without it, a volume keeps its budget, and a new one gets 450GiB.
    budget: ""

rdma:
  enabled: false
  # What the cluster's RDMA device plug-in offers, and how many each worker takes.
  resource: rdma/hca_shared_devices_a
  count: 1
  # The Multus networks to attach, which RoCE and SR-IOV need.
  networks: ""

# Lets workers on one node read each other's GPUs. It makes their pods privileged.
nvlink:
  enabled: false

networkPolicy:
  enabled: true
  # Who may reach the routers' HTTP port, as a policy's `from` lists them. The default is everyone.
  clients: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1
