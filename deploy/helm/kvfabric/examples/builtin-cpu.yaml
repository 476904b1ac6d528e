# For trying the chart out. It needs no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: builtin
cache:
  host: 256MiB
prefill:
  gpus: 0
  args: [--kv-memory, 256MiB]
  resources:
    requests: {cpu: "1", memory: 2Gi}
decode:
  gpus: 0
  args: [--kv-memory, 256MiB]
  resources:
    requests: {cpu: "1", memory: 2Gi}
