# A job for Prometheus that gives the labels which the alerts and the autoscalers need.
scrape_configs:
  - job_name: kvfabric
    # The key `metrics` of the routers' API keys, which opens no other route. Leave this out if
    # they have none.
    authorization:
      credentials_file: /etc/prometheus/kvfabric-metrics-key
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=kvfabric,app.kubernetes.io/component=router
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]
        target_label: app_kubernetes_io_instance
