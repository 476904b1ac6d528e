{{- /* deploy/prometheus/adapter.yaml gives these metrics to Kubernetes. */}}
{{- range $poolName, $metric := dict "prefill" "kvfabric_queued_tokens" "decode" "kvfabric_worker_requests" }}
{{- $scaling := (get $.Values $poolName).autoscaling }}
{{- $name := printf "%s-%s" (include "kvfabric.name" $) $poolName }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "kvfabric.selector" (list $ $poolName) | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector:
            matchLabels: {app_kubernetes_io_instance: {{ quote $.Release.Name }}}
            matchExpressions:
              - {key: role, operator: In, values: {{ ternary "[prefill]" "[decode, both]" (eq $poolName "prefill") }}}
        target: {type: AverageValue, averageValue: {{ $scaling.target | int64 | quote }}}
  behavior:
    # A pod takes minutes to start, and its cache is lost when it stops.
    scaleDown: {stabilizationWindowSeconds: 600}
{{- end }}
{{- end }}
