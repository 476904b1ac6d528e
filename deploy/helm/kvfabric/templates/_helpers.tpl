{{- define "kvfabric.name" -}}
{{- ternary .Release.Name (printf "%s-kvfabric" .Release.Name) (contains "kvfabric" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "kvfabric.labels" -}}
app.kubernetes.io/name: kvfabric
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Selects one kind of pod. It takes the root and the component. */}}
{{- define "kvfabric.selector" -}}
{{ include "kvfabric.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvfabric.workers" -}}
matchLabels: {{- include "kvfabric.labels" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
{{- end }}

{{/* Selects the pods that KV moves between. */}}
{{- define "kvfabric.peers" -}}
matchLabels: {{- include "kvfabric.labels" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode, cache]}
{{- end }}

{{/* Adds IPC_LOCK to a security context, so that the memlock limit does not bound what RDMA pins. */}}
{{- define "kvfabric.mayPin" -}}
{{- $added := append (. | dig "capabilities" "add" list) "IPC_LOCK" | uniq }}
{{- $_ := mergeOverwrite . (dict "capabilities" (dict "add" $added)) }}
{{- end }}

{{/* Tells whether this release has made a live object. Helm would delete one that it lacks now, unless it is marked to be kept. */}}
{{- define "kvfabric.hasMade" -}}
{{- if eq (last . | dig "metadata" "annotations" "meta.helm.sh/release-name" "") (first .).Release.Name }}yes{{ end }}
{{- end }}

{{- define "kvfabric.model" -}}
{{ required "Name the model, as with --set model=NAME." .Values.model | quote }}
{{- end }}

{{/* A pod's spec, from the root and the user's part of it. Draining takes at most 130 s. */}}
{{- define "kvfabric.pod" -}}
{{- $ours := dict "terminationGracePeriodSeconds" 140 "automountServiceAccountToken" false "enableServiceLinks" false }}
{{- with (first .).Values.image.pullSecrets }}{{ $_ := set $ours "imagePullSecrets" . }}{{ end }}
{{- if (last .).hostNetwork }}{{ $_ := set $ours "dnsPolicy" "ClusterFirstWithHostNet" }}{{ end }}
{{- merge (deepCopy (last .)) $ours | toYaml }}
{{- end }}

{{- define "kvfabric.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A container's variables, from the root and our own for it. One of the user's replaces ours. */}}
{{- define "kvfabric.env" -}}
{{- $theirs := (first .).Values.env }}
{{- $named := dict }}
{{- range $theirs }}{{ $_ := set $named .name true }}{{ end }}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- range $name, $value := set (last .) "KVFABRIC_SECRET_FILE" "/run/kvfabric/secret/secret" }}
{{- if not (hasKey $named $name) }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- with $theirs }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "kvfabric.mounts" -}}
- {name: secret, mountPath: /run/kvfabric/secret, readOnly: true}
{{- with .Values.volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "kvfabric.volumes" -}}
- name: secret
  secret: {secretName: {{ .Values.secret.existing | default (include "kvfabric.name" .) | quote }}}
{{- with .Values.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A container's arguments must all be text. */}}
{{- define "kvfabric.args" -}}
{{- range . }}
- {{ ternary (toString .) (toJson .) (kindIs "string" .) | quote }}
{{- end }}
{{- end }}
