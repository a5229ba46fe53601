{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-engines
  labels: {{- include "tiltyard.labels" . | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: tiltyard/deployment, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "tiltyard.labels" . | nindent 14 }}
        {{- with .Values.networkPolicy.alsoFrom }}{{ toYaml . | nindent 8 }}{{ end }}
    {{- if .Values.keda.enabled }}
    # KEDA reads each engine's metrics.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Values.keda.namespace | default "keda" | quote }}}
          podSelector:
            matchLabels: {app: keda-operator}
      ports: [{port: 8080}]
    {{- end }}
{{- with .Values.networkPolicy.webhookEgress }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-webhooks
  labels: {{- include "tiltyard.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tiltyard.labels" $ | nindent 6 }}
      app.kubernetes.io/component: reaper
  policyTypes: [Egress]
  egress: {{ toJson . }}
{{- end }}
{{- end }}
