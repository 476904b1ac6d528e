{{- if .Values.disruptionBudget.enabled }}
{{- range $component := list "router" "prefill" "decode" }}
{{- $selector := include "kvfabric.selector" (list $ $component) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvfabric.name" $ }}-{{ $component }}
  labels: {{- $selector | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
{{- end }}
