{{- $name := include "kvfabric.name" . }}
{{- $values := .Values }}
{{- $workers := .Values.workers }}
{{- $isVllm := eq .Values.engine "vllm" }}
{{- if gt (int $workers.firstDataPort) (int $workers.lastDataPort) }}
{{- fail "workers.firstDataPort is above workers.lastDataPort." }}
{{- end }}
{{- $hasService := include "kvfabric.slabMiB" . }}
{{- $env := include "kvfabric.cacheEnv" . | fromYaml }}
{{- $_ := merge $env (include (ternary "kvfabric.diskEnv" "kvfabric.meetingEnv" (not $hasService)) . | fromYaml) }}
{{- $_ := set $env "KVFABRIC_ROUTER" (printf "%s-control.%s.svc:8001" $name .Release.Namespace) }}
{{- if $values.nvlink.enabled }}
{{- $_ := set $env "KVFABRIC_SOCKET_FOLDER" "/run/kvfabric/sockets" }}
{{- end }}
{{- range $poolName := list "prefill" "decode" }}
{{- $pool := get $values $poolName }}
{{- $selector := include "kvfabric.selector" (list $ $poolName) }}
{{- $hasPrefillers := or $values.prefill.replicas $values.prefill.autoscaling.enabled }}
{{- $role := ternary "both" $poolName (and (eq $poolName "decode") (not $hasPrefillers)) }}
{{- $limits := dict }}
{{- if $pool.gpus }}{{ $_ := set $limits "nvidia.com/gpu" $pool.gpus }}{{ end }}
{{- if $values.rdma.enabled }}{{ $_ := set $limits $values.rdma.resource $values.rdma.count }}{{ end }}
{{- /* The built-in engine has no HTTP server. It opens its first port once its model is loaded. */}}
{{- $probe := ternary "httpGet: {path: /health, port: http}" "tcpSocket: {port: data}" $isVllm }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $poolName }}
  labels: {{- $selector | nindent 4 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  # A worker joins the routers just after it is ready.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ add $workers.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{- toYaml $workers.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      {{- if and $values.rdma.enabled $values.rdma.networks }}
      annotations:
        k8s.v1.cni.cncf.io/networks: {{ quote $values.rdma.networks }}
      {{- end }}
    spec:
      {{- include "kvfabric.pod" (list $ $pool.pod) | nindent 6 }}
      {{- if $values.nvlink.enabled }}
      hostIPC: true
      hostPID: true
      {{- end }}
      containers:
        - name: worker
          {{- include "kvfabric.image" $ | nindent 10 }}
          command:
            {{- if $values.nvlink.enabled }}
            # A privileged pod sees all GPUs. It must still compute only on those that it was given.
            - sh
            - -c
            - |
              case $NVIDIA_VISIBLE_DEVICES in void | all | /*)
                echo "nvlink.enabled needs the device plug-in's DEVICE_LIST_STRATEGY=envvar." >&2
                exit 2
              esac
              CUDA_VISIBLE_DEVICES=$NVIDIA_VISIBLE_DEVICES exec "$@"
            - sh
            {{- end }}
            {{- ternary (list "vllm" "serve") (list "kvfabric" "worker") $isVllm | toYaml | nindent 12 }}
          args:
            {{- if $isVllm }}
            {{- $kvRole := get (dict "prefill" "kv_producer" "decode" "kv_consumer" "both" "kv_both") $role }}
            - {{ include "kvfabric.model" $ }}
            - --host=$(POD_IP)
            - --port=8100
            - --shutdown-timeout=120
            - --enable-scale-out
            - --middleware=kvfabric.engines.vllm.guard.Guard
            - --kv-transfer-config
            - {{ dict "kv_connector" "KVFabricConnector" "kv_role" $kvRole | toJson | quote }}
            {{- else }}
            - --model
            - {{ include "kvfabric.model" $ }}
            - --role={{ $role }}
            {{- end }}
            {{- include "kvfabric.args" $pool.args | indent 12 }}
          env:
            - name: KVFABRIC_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- include "kvfabric.env" (list $ $env) | indent 12 }}
          ports:
            - {name: data, containerPort: {{ $workers.firstDataPort }}}
            {{- if $isVllm }}
            - {name: http, containerPort: 8100}
            {{- end }}
          startupProbe:
            {{ $probe }}
            periodSeconds: 5
            failureThreshold: {{ div $workers.startupSeconds 5 }}
          readinessProbe:
            {{ $probe }}
            timeoutSeconds: 5
          # It outlasts a drain, during which vLLM may fail its probes.
          livenessProbe:
            {{ $probe }}
            timeoutSeconds: 5
            failureThreshold: 15
          resources: {{- merge (deepCopy $pool.resources) (dict "limits" $limits) | toYaml | nindent 12 }}
          {{- $security := deepCopy $pool.securityContext }}
          {{- if $values.nvlink.enabled }}
          {{- $_ := set $security "privileged" true }}
          {{- else if $values.rdma.enabled }}
          {{- include "kvfabric.mayPin" $security }}
          {{- end }}
          {{- with $security }}
          securityContext: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            {{- include "kvfabric.mounts" $ | nindent 12 }}
            - {name: state, mountPath: /run/kvfabric/state}
            {{- if $values.nvlink.enabled }}
            - {name: sockets, mountPath: /run/kvfabric/sockets}
            {{- else }}
            - {name: shm, mountPath: /dev/shm}
            {{- if $hasService }}
            - {name: sockets, mountPath: /run/kvfabric/sockets, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if not $hasService }}
            {{- include "kvfabric.diskMount" $ | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "kvfabric.volumes" $ | nindent 8 }}
        # Indexes, and pins that no shared tier records, then outlast a container's restart.
        - name: state
          emptyDir: {}
        {{- if or $values.nvlink.enabled $hasService }}
        {{- include "kvfabric.socketsVolume" $ | nindent 8 }}
        {{- end }}
        {{- if not $values.nvlink.enabled }}
        # A container's own /dev/shm has only 64 MiB.
        - name: shm
          emptyDir: {medium: Memory}
        {{- end }}
        {{- if not $hasService }}
        {{- include "kvfabric.diskVolume" $ | nindent 8 }}
        {{- end }}
{{- end }}
