{{- $name := include "kvfabric.name" . }}
{{- $live := lookup "v1" "Secret" .Release.Namespace $name }}
{{- if or (not .Values.secret.existing) (include "kvfabric.hasMade" (list . $live)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvfabric.labels" . | nindent 4 }}
  # It is the only key to the stored cache.
  annotations: {helm.sh/resource-policy: keep}
data:
  # Another secret would split the cluster in a rollout, and make the cache unreadable.
  secret: {{ $live | dig "data" "secret" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
