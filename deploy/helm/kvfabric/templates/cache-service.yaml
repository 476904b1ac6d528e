{{- $slabMiB := include "kvfabric.slabMiB" . }}
{{- if $slabMiB }}
{{- $name := include "kvfabric.name" . }}
{{- $values := .Values }}
{{- $service := .Values.cache.service }}
{{- $selector := include "kvfabric.selector" (list . "cache") }}
{{- $pools := pick $values "decode" }}
{{- if or $values.prefill.replicas $values.prefill.autoscaling.enabled }}{{ $_ := set $pools "prefill" $values.prefill }}{{ end }}

{{- /* It runs as the decoders do, with their account for S3 and their network for RDMA. */}}
{{- $pod := pick $values.decode.pod "securityContext" "serviceAccountName" "priorityClassName" "hostNetwork" "hostAliases" "dnsPolicy" "dnsConfig" "imagePullSecrets" | deepCopy }}
{{- $security := mergeOverwrite (deepCopy $values.decode.securityContext) (deepCopy $service.securityContext) }}
{{- $limits := dict }}
{{- if $values.rdma.enabled }}
{{- $_ := set $limits $values.rdma.resource $values.rdma.count }}
{{- include "kvfabric.mayPin" $security }}
{{- end }}

{{- /* Kubernetes may let a pod onto nodes that are tainted with a resource that it asks for. */}}
{{- $tolerations := list }}
{{- range $pools }}
{{- $tolerations = concat $tolerations (.pod.tolerations | default list) }}
{{- if .gpus }}{{ $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists") }}{{ end }}
{{- end }}
{{- with $tolerations }}{{ $_ := set $pod "tolerations" (uniq .) }}{{ end }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $affinity := dict }}
{{- with include "kvfabric.nodesOf" $pools }}
{{- $_ := set $affinity "nodeAffinity" (dict $required (dict "nodeSelectorTerms" (fromYamlArray .))) }}
{{- end }}
{{- if $service.waitsForWorkers }}
{{- $beside := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (include "kvfabric.workers" . | fromYaml) }}
{{- $_ := set $affinity "podAffinity" (dict $required (list $beside)) }}
{{- end }}
{{- with $affinity }}{{ $_ := set $pod "affinity" . }}{{ end }}
{{- $pod = mergeOverwrite $pod (deepCopy $service.pod) }}

{{- $uid := include "kvfabric.uid" (dict "securityContext" $security "pod" $pod) }}
{{- range $poolName, $pool := $pools }}
{{- if ne (include "kvfabric.uid" $pool) $uid }}
{{- fail (printf "%s runs as user %s and the cache service as user %s, but they share a socket. Give them one runAsUser, or set cache.service.enabled=false." $poolName (include "kvfabric.uid" $pool) $uid) }}
{{- end }}
{{- $tiers := "(host|disk|plugin)[-_]cache|(redis|s3)([-_]size)?|tenant[-_]quota" }}
{{- range $pool.args }}
{{- with regexFind (printf "^--(%s)(-size)?(=|$)|[\".](%s)(_size)?(\"|=|$)" $tiers $tiers) (ternary (toString .) (toJson .) (kindIs "string" .)) }}
{{- fail (printf "%s.args sets %s, but the tiers are the cache service's. Set its KVFABRIC_ variable in `env`, or set cache.service.enabled=false." $poolName (trimAll "\".=" .)) }}
{{- end }}
{{- end }}
{{- end }}

{{- $image := deepCopy $values.image }}
{{- with $service.imageTag }}{{ $_ := set $image "tag" . }}{{ end }}
{{- $image = include "kvfabric.image" (dict "Values" (dict "image" $image) "Chart" .Chart) }}
{{- $env := merge (include "kvfabric.cacheEnv" . | fromYaml) (include "kvfabric.diskEnv" . | fromYaml) (include "kvfabric.meetingEnv" . | fromYaml) }}
{{- /* The image's own value would show it every GPU of the node. */}}
{{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- /* The process itself needs some memory beside its slab. */}}
{{- $requests := dict "cpu" "100m" "memory" (printf "%dMi" (add $slabMiB 512)) }}
{{- $look := "import os; from kvfabric.cache.service.meeting import look_at; look_at(os.environ['KVFABRIC_CACHE_SERVICE'])" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-cache
  labels: {{- $selector | nindent 4 }}
spec:
  # A pod that waits for workers counts as unavailable, and would hold up a slower rollout for ever.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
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
      {{- include "kvfabric.pod" (list . (omit $pod "initContainers")) | nindent 6 }}
      {{- if or (ne $uid "0") $pod.initContainers }}
      initContainers:
        {{- if ne $uid "0" }}
        # A kubelet makes the node's folders for root, and no fsGroup applies to them.
        - name: own-folders
          {{- $image | nindent 10 }}
          command: [chown, -hR, {{ quote $uid }}, /run/kvfabric/sockets, /run/kvfabric/state]
          resources: {{- omit $service.resources "claims" | toYaml | nindent 12 }}
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE]}
          volumeMounts:
            - {name: sockets, mountPath: /run/kvfabric/sockets}
            - {name: state, mountPath: /run/kvfabric/state}
        {{- end }}
        {{- with $pod.initContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
      containers:
        - name: cache
          {{- $image | nindent 10 }}
          command: [kvfabric, cache, serve]
          args: [--workers={{ $service.workersPerNode }}]
          env: {{- include "kvfabric.env" (list . $env) | indent 12 }}
          # These ask at its socket. A port would accept connections even while it is frozen.
          startupProbe:
            exec: {command: [python3, -c, {{ quote $look }}]}
            periodSeconds: 5
            timeoutSeconds: 20
            failureThreshold: 60
          livenessProbe:
            exec: {command: [python3, -c, {{ quote $look }}]}
            periodSeconds: 120
            timeoutSeconds: 20
            failureThreshold: 2
          resources: {{- merge (deepCopy $service.resources) (dict "requests" $requests "limits" $limits) | toYaml | nindent 12 }}
          {{- with $security }}
          securityContext: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            {{- include "kvfabric.mounts" . | nindent 12 }}
            - {name: sockets, mountPath: /run/kvfabric/sockets}
            - {name: state, mountPath: /run/kvfabric/state}
            - {name: shm, mountPath: /dev/shm}
            {{- include "kvfabric.diskMount" . | nindent 12 }}
      volumes:
        {{- include "kvfabric.volumes" . | nindent 8 }}
        {{- include "kvfabric.socketsVolume" . | nindent 8 }}
        # Indexes, and pins that no shared tier records, then outlast the pod and a reboot.
        - name: state
          hostPath: {path: /var/lib/kvfabric/{{ .Release.Namespace }}/{{ $name }}, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory}
        {{- include "kvfabric.diskVolume" . | nindent 8 }}
{{- end }}
