{{- if not .Values.secret.existing }}
{{- $name := include "kvfabric.name" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvfabric.labels" . | nindent 4 }}
data:
  # Another secret would split the cluster in a rollout, and make the cache unreadable.
  secret: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "secret" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
