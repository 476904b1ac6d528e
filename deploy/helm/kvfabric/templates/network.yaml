{{- if .Values.networkPolicy.enabled }}
{{- $name := include "kvfabric.name" . }}
{{- $routers := include "kvfabric.selector" (list . "router") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-router
  labels: {{- include "kvfabric.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $routers | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    # Each of a router's processes has a control port.
    - ports: [{port: 8001, endPort: {{ add 8000 .Values.router.processes }}}]
      from:
        - podSelector: {{- include "kvfabric.workers" . | nindent 12 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-workers
  labels: {{- include "kvfabric.labels" . | nindent 4 }}
spec:
  podSelector: {{- include "kvfabric.workers" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .Values.workers.firstDataPort }}, endPort: {{ .Values.workers.lastDataPort }}}]
      from:
        - podSelector: {{- include "kvfabric.peers" . | nindent 12 }}
    {{- if eq .Values.engine "vllm" }}
    - ports: [{port: 8100}]
      from:
        - podSelector:
            matchLabels: {{- $routers | nindent 14 }}
    {{- end }}
{{- if include "kvfabric.slabMiB" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-cache
  labels: {{- include "kvfabric.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvfabric.selector" (list . "cache") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .Values.workers.firstDataPort }}, endPort: {{ .Values.workers.lastDataPort }}}]
      from:
        - podSelector: {{- include "kvfabric.workers" . | nindent 12 }}
{{- end }}
{{- end }}
