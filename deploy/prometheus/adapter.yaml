# Values for the chart prometheus-adapter, which gives these metrics to Kubernetes' autoscaler.
# Every router reports every worker, so each worker is counted once.
rules:
  external:
    - seriesQuery: '{__name__=~"kvfabric_queued_tokens|kvfabric_worker_requests"}'
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum(max by (worker) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m])))
