# Each alert is for one release of the chart, which Prometheus' usual job for pods names by the labels
# `namespace` and `app_kubernetes_io_instance`. Without those, it is for all routers together.
groups:
  - name: kvfabric
    rules:
      - alert: KVFabricNoRouter
        expr: absent(kvfabric_requests_in_flight)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router can be scraped. If the routers have API keys, the job needs the key `metrics`.
      - alert: KVFabricNoDecoder
        expr: >-
          max by (namespace, app_kubernetes_io_instance, model)
          (kvfabric_workers{role=~"decode|both", state="up"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker can decode {{ $labels.model }}.
      - alert: KVFabricErrors
        expr: >-
          sum by (namespace, app_kubernetes_io_instance) (rate(kvfabric_responses_total{status=~"5.."}[5m]))
          > 0.01 * sum by (namespace, app_kubernetes_io_instance) (rate(kvfabric_responses_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the requests fail.
      - alert: KVFabricRefusals
        expr: >-
          sum by (namespace, app_kubernetes_io_instance) (rate(kvfabric_responses_total{status="429"}[5m]))
          > 0.01 * sum by (namespace, app_kubernetes_io_instance) (rate(kvfabric_responses_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the requests get 429. The routers' lag shows whether they or the workers are full.
      - alert: KVFabricRouterLags
        expr: histogram_quantile(0.9, rate(kvfabric_loop_lag_seconds_bucket[5m])) > 0.025
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The router {{ $labels.instance }} is near its limit. Add routers or processes.
      - alert: KVFabricFallbacks
        expr: >-
          sum by (namespace, app_kubernetes_io_instance, cause)
          (rate(kvfabric_fallback_causes_total{cause!="not_handed_over"}[5m]))
          > ignoring (cause) group_left
          0.05 * sum by (namespace, app_kubernetes_io_instance) (rate(kvfabric_served_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests take a slower path, for the cause {{ $labels.cause }}.
      - alert: KVFabricLostRdma
        expr: >-
          sum by (namespace, app_kubernetes_io_instance) (rate(kvfabric_transfer_bytes_total{lane=~"tcp.*"}[5m])) > 0
          and sum by (namespace, app_kubernetes_io_instance) (kvfabric_transfer_bytes_total{lane="rdma"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Some KV moves over TCP, in a cluster that has used RDMA.
      - alert: KVFabricIndexFull
        expr: increase(kvfabric_index_ignored_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: The router has no room for some prefixes of the {{ $labels.tier }}, and places worse.
