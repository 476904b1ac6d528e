{{/* The variables that describe the tiers and the data ports, as YAML. */}}
{{- define "kvfabric.cacheEnv" -}}
KVFABRIC_HOST: $(POD_IP)
KVFABRIC_HOST_CACHE: {{ quote .Values.cache.host }}
KVFABRIC_DATA_PORTS: {{ printf "%v-%v" .Values.workers.firstDataPort .Values.workers.lastDataPort }}
XDG_STATE_HOME: /run/kvfabric/state
{{- end }}

{{/* The variables, the mount and the volume of the disk tier, for the pods that have the tiers. */}}
{{- define "kvfabric.diskEnv" -}}
{{- if .Values.cache.volume.enabled }}
KVFABRIC_DISK_CACHE: /var/cache/kvfabric
KVFABRIC_DISK_CACHE_DEFAULT_SIZE: 450GiB
{{- with .Values.cache.volume.budget }}
KVFABRIC_DISK_CACHE_SIZE: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvfabric.diskMount" -}}
{{- if .Values.cache.volume.enabled -}}
- {name: cache, mountPath: /var/cache/kvfabric}
{{- end }}
{{- end }}

{{- define "kvfabric.diskVolume" -}}
{{- if .Values.cache.volume.enabled -}}
- name: cache
  persistentVolumeClaim:
    claimName: {{ .Values.cache.volume.existingClaim | default (printf "%s-cache" (include "kvfabric.name" .)) | quote }}
{{- end }}
{{- end }}

{{/* The node's folder in which this release's pods meet. */}}
{{- define "kvfabric.socketsVolume" -}}
- name: sockets
  hostPath: {path: /run/kvfabric/{{ .Release.Namespace }}/{{ include "kvfabric.name" . }}, type: DirectoryOrCreate}
{{- end }}

{{/* The variables with which workers and their node's service find each other. */}}
{{- define "kvfabric.meetingEnv" -}}
KVFABRIC_CACHE_SERVICE: node
KVFABRIC_CACHE_SOCKET_FOLDER: /run/kvfabric/sockets
{{- end }}

{{/* Reads a size as kvfabric does, and gives its bytes. */}}
{{- define "kvfabric.bytes" -}}
{{- $text := toString . | lower | replace "_" "" | nospace }}
{{- if not (regexMatch "^([0-9]+\\.?[0-9]*|\\.[0-9]+)([kmgt]i?)?(b|bytes?)?$" $text) }}
{{- fail (printf "cache.host is %q, which is not a size. Write it like 512MiB or 64GiB." (toString .)) }}
{{- end }}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 }}
{{- $unit := regexFind "[kmgt]i?" (regexReplaceAll "b.*" $text "") }}
{{- mulf (regexFind "^[0-9.]+" $text) (get $units $unit) | int64 }}
{{- end }}

{{/* The MiB of the slab that a node's service fills. It is empty if the release has no service. */}}
{{- define "kvfabric.slabMiB" -}}
{{- $given := dict "KVFABRIC_HOST_CACHE" .Values.cache.host "KVFABRIC_DISK_CACHE" .Values.cache.volume.enabled }}
{{- range .Values.env }}
{{- if not .valueFrom }}{{ $_ := set $given .name (.value | default "") }}
{{- else if ne .name "KVFABRIC_HOST_CACHE" }}{{ $_ := set $given .name "unknown" }}{{ end }}
{{- end }}
{{- if and .Values.cache.service.enabled (ne (get $given "KVFABRIC_CACHE_SERVICE") "off") }}
{{- $shared := pick $given "KVFABRIC_DISK_CACHE" "KVFABRIC_REDIS" "KVFABRIC_S3" "KVFABRIC_PLUGIN_CACHE" | values | compact | len }}
{{- $host := mul (include "kvfabric.bytes" $given.KVFABRIC_HOST_CACHE) .Values.cache.service.workersPerNode }}
{{- if or $host $shared }}{{ add (div (add $host 1048575) 1048576) 512 (mul $shared 1024) }}{{ end }}
{{- end }}
{{- end }}

{{/* The uid of a pool's containers, or the service's. It is 0 unless their values name one. */}}
{{- define "kvfabric.uid" -}}
{{- .securityContext | dig "runAsUser" (.pod | dig "securityContext" "runAsUser" 0) | int64 }}
{{- end }}

{{/* The nodes that any of the pools may run on, as the terms of a node affinity. It is empty for all nodes. */}}
{{- define "kvfabric.nodesOf" -}}
{{- $terms := list }}
{{- range . }}
{{- $selected := list }}
{{- range $key, $value := .pod.nodeSelector }}
{{- $selected = append $selected (dict "key" $key "operator" "In" "values" (list $value)) }}
{{- end }}
{{- range .pod | dig "affinity" "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list dict) }}
{{- $term := deepCopy . }}
{{- with concat (.matchExpressions | default list) $selected }}{{ $_ := set $term "matchExpressions" . }}{{ end }}
{{- $terms = append $terms $term }}
{{- end }}
{{- end }}
{{- if eq (len (compact $terms)) (len $terms) }}{{ uniq $terms | toYaml }}{{ end }}
{{- end }}
