{{- if .Values.keda.enabled }}
{{- $kafka := .Values.kafka }}
{{- $slots := .Values.settings }}
{{- $authenticates := or $kafka.saslSecret $kafka.caSecret }}
{{- /* A group, its topic, and the lag that one replica is good for. `control` only has to wake a
quantizer, for a rerun of the fidelity stage. */}}
{{- $triggers := dict
  "quantizer" (list
    (list "quantizer" "submission-created" $slots.quantize_slots)
    (list "quantizer" "stress-checked" 1)
    (list "quantizer" "control" 1000000))
  "stress" (list (list "stress" "deployed" $slots.profile_slots))
  "scorer" (list
    (list "scorer" "stress-checked" $slots.safety_slots)
    (list "scorer" "evaluation-requests" (default 2 $slots.evaluation_slots))
    (list "scorer-ratings" "battles" (dig "autoscaling" "votesPerReplica" 50000 .Values.services.scorer))) }}
{{- range $name, $watched := $triggers }}
{{- with (get $.Values.services $name).autoscaling }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "tiltyard.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-{{ $name }}}
  minReplicaCount: {{ .min }}
  maxReplicaCount: {{ .max }}
  pollingInterval: 10
  cooldownPeriod: {{ $.Values.keda.cooldownSeconds }}
  triggers:
    {{- range $watched }}
    - type: kafka
      metadata:
        bootstrapServers: {{ quote $kafka.brokers }}
        consumerGroup: {{ $kafka.topicPrefix }}{{ index . 0 }}
        topic: {{ $kafka.topicPrefix }}{{ index . 1 }}
        lagThreshold: {{ index . 2 | int | quote }}
        offsetResetPolicy: earliest
        # A long job keeps its offset where it is, and must still count.
        excludePersistentLag: "false"
        scaleToZeroOnInvalidOffset: "false"
        tls: {{ ternary "enable" "disable" $kafka.tls }}
        {{- if $kafka.saslSecret }}
        sasl: {{ get (dict "SCRAM-SHA-512" "scram_sha512" "SCRAM-SHA-256" "scram_sha256" "PLAIN" "plaintext" "OAUTHBEARER" "oauthbearer") $kafka.saslMechanism }}
        {{- with $kafka.oauthTokenUrl }}
        oauthTokenEndpointUri: {{ quote . }}
        scopes: {{ replace " " "," (default "" $kafka.oauthScope) | quote }}
        {{- end }}
        {{- end }}
      {{- if $authenticates }}
      authenticationRef: {name: {{ $.Release.Name }}-kafka}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- if $authenticates }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ .Release.Name }}-kafka
  labels: {{- include "tiltyard.labels" . | nindent 4 }}
spec:
  secretTargetRef:
    {{- with $kafka.saslSecret }}
    - {parameter: username, name: {{ quote . }}, key: username}
    - {parameter: password, name: {{ quote . }}, key: password}
    {{- end }}
    {{- with $kafka.caSecret }}
    - {parameter: ca, name: {{ quote . }}, key: ca.crt}
    {{- end }}
{{- end }}
{{- end }}
