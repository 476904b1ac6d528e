{{- $name := include "kvfabric.name" . }}
{{- $selector := include "kvfabric.selector" (list . "router") }}
{{- $router := .Values.router }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- $selector | nindent 4 }}
spec:
  replicas: {{ $router.replicas }}
  # A new router is ready with its first decoder, and the other workers find it within seconds.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds 600 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      {{- if not .Values.secret.apiKeys }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
      {{- end }}
    spec:
      {{- include "kvfabric.pod" (list . $router.pod) | nindent 6 }}
      containers:
        - name: router
          {{- include "kvfabric.image" . | nindent 10 }}
          command: [kvfabric, router]
          args:
            - --model
            - {{ include "kvfabric.model" . }}
            - --engine={{ .Values.engine }}
            - {{ printf "--host=%s" $router.host | quote }}
            - --control-host=$(POD_IP)
            - --processes={{ $router.processes }}
            {{- if .Values.secret.apiKeys }}
            - --api-keys=/run/kvfabric/keys/keys.toml
            {{- end }}
            {{- include "kvfabric.args" $router.args | indent 12 }}
          env: {{- include "kvfabric.env" (list . dict) | indent 12 }}
          # The Service goes on sending requests for a moment after the pod is deleted.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          ports:
            - {name: http, containerPort: 8000}
            - {name: control, containerPort: 8001}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{- toYaml $router.resources | nindent 12 }}
          {{- with $router.securityContext }}
          securityContext: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            {{- include "kvfabric.mounts" . | nindent 12 }}
            {{- if .Values.secret.apiKeys }}
            - {name: keys, mountPath: /run/kvfabric/keys, readOnly: true}
            {{- end }}
      volumes:
        {{- include "kvfabric.volumes" . | nindent 8 }}
        {{- with .Values.secret.apiKeys }}
        - name: keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  type: {{ $router.serviceType }}
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# This name has the address of each router, and a worker joins them all.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-control
  labels: {{- $selector | nindent 4 }}
spec:
  clusterIP: None
  # A router is not ready until workers have joined it.
  publishNotReadyAddresses: true
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: control, port: 8001, targetPort: control}
