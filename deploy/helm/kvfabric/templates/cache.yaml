{{- $volume := .Values.cache.volume }}
{{- $name := printf "%s-cache" (include "kvfabric.name" .) }}
{{- $live := lookup "v1" "PersistentVolumeClaim" .Release.Namespace $name }}
{{- $isWanted := and $volume.enabled (not $volume.existingClaim) }}
{{- if or $isWanted (include "kvfabric.hasMade" (list . $live)) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- include "kvfabric.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  {{- with ternary $volume.storageClass ($live | dig "spec" "storageClassName" "") $isWanted }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ ternary $volume.size ($live | dig "spec" "resources" "requests" "storage" "") $isWanted | quote }}}
{{- end }}
