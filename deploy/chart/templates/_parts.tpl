{{- define "tiltyard.labels" -}}
app.kubernetes.io/name: tiltyard
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "tiltyard.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom: {secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}}
{{- end }}

{{- /* What every container gets: the settings, and the way to Kafka. */ -}}
{{- define "tiltyard.env" -}}
{{- $kafka := .Values.kafka }}
{{- $fixed := dict
  "bus" (printf "kafka://%s" (required "Set kafka.brokers." $kafka.brokers))
  "store" (required "Set s3.store." .Values.s3.store)
  "topic_prefix" $kafka.topicPrefix
  "kafka_tls" $kafka.tls
  "kafka_sasl_mechanism" $kafka.saslMechanism
  "kafka_oauth_token_url" (default "" $kafka.oauthTokenUrl)
  "kafka_oauth_scope" (default "" $kafka.oauthScope)
  "kafka_ca_file" (ternary "/etc/kafka/ca.crt" "" (not (empty $kafka.caSecret)))
  "s3_endpoint_url" .Values.s3.endpoint
  "s3_region" .Values.s3.region
  "cluster" "kserve"
  "kserve_namespace" .Release.Namespace
  "kserve_service_account" (printf "%s-engine" .Release.Name)
  "kserve_sidecar_image" .Values.image
  "kserve_sidecar_secret" .Values.s3.engineSecret
  "kserve_keda" .Values.keda.enabled
  "host" "0.0.0.0"
  "port" 8700 }}
{{- $settings := mergeOverwrite (deepCopy .Values.settings) $fixed }}
{{- /* In values.yaml, Helm would add the default class to those of the user. */}}
{{- $classes := dict }}
{{- range $name, $class := $settings.hardware | default (dict "l40s" dict) }}
{{- if not (kindIs "invalid" $class) }}
{{- $l40s := dict "gpu" "NVIDIA L40S" "memory_gb" 48 "serving_gpus" 8 "profiling_gpus" 2 }}
{{- $filled := ternary $l40s dict (eq $name "l40s") }}
{{- range $key, $value := $class }}
{{- $_ := set $filled $key $value }}
{{- end }}
{{- $_ := set $classes $name $filled }}
{{- end }}
{{- end }}
{{- range $name, $endpoint := $settings.endpoints }}
{{- if hasKey $endpoint "api_key" }}
{{- fail (printf "settings.endpoints.%s.api_key is a secret. Name its Secret in endpointSecrets." $name) }}
{{- end }}
{{- end }}
{{- range $name, $_ := .Values.endpointSecrets }}
{{- $endpoint := get ($settings.endpoints | default dict) $name }}
{{- if not $endpoint }}
{{- fail (printf "endpointSecrets names %s, which is not in settings.endpoints." $name) }}
{{- end }}
{{- $_ := set $endpoint "api_key_file" (printf "/etc/endpoints/%s" $name) }}
{{- end }}
{{- range $name, $_ := .Values.webhookSecrets }}
{{- if not (hasKey ($settings.webhooks | default dict) $name) }}
{{- fail (printf "webhookSecrets names %s, which is not in settings.webhooks." $name) }}
{{- end }}
{{- end }}
{{- range $name, $given := $settings.webhooks }}
{{- $webhook := $given | default dict }}
{{- $slack := eq (toString $webhook.format) "slack" }}
{{- if or $webhook.secret (and $slack $webhook.url) }}
{{- fail (printf "settings.webhooks.%s holds a secret. Name its Secret in webhookSecrets." $name) }}
{{- end }}
{{- if hasKey ($.Values.webhookSecrets | default dict) $name }}
{{- if not $webhook.url }}
{{- $_ := set $webhook "url_file" (printf "/etc/webhooks/%s/url" $name) }}
{{- end }}
{{- if not $slack }}
{{- $_ := set $webhook "secret_file" (printf "/etc/webhooks/%s/secret" $name) }}
{{- end }}
{{- $_ := set $settings.webhooks $name $webhook }}
{{- else if not (or $webhook.secret_file (and $slack $webhook.url_file)) }}
{{- fail (printf "settings.webhooks.%s needs a Secret. Name it in webhookSecrets." $name) }}
{{- end }}
{{- end }}
{{- range $name, $value := set $settings "hardware" $classes }}
{{- if has $name (list "tokens" "token" "kafka_password" "safety_judge_api_key") }}
{{- fail (printf "settings.%s is a secret. Give it by reference, in a Secret." $name) }}
{{- end }}
{{- $text := ternary (toString $value) (toJson $value) (kindIs "string" $value) }}
{{- if $text }}
- name: TILTYARD_{{ upper $name }}
  value: {{ quote $text }}
{{- end }}
{{- end }}
{{- with $kafka.saslSecret }}
{{ include "tiltyard.fromSecret" (list "TILTYARD_KAFKA_USERNAME" . "username") }}
{{ include "tiltyard.fromSecret" (list "TILTYARD_KAFKA_PASSWORD" . "password") }}
{{- end }}
{{- end }}

{{- define "tiltyard.pod" -}}
# Kubernetes would otherwise set TILTYARD_PORT for a Service of that name.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "tiltyard.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "tiltyard.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- with .Values.kafka.caSecret }}
- {name: kafka-ca, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
{{- end }}
{{- end }}

{{- define "tiltyard.mounts" -}}
- {name: tmp, mountPath: /tmp}
{{- if .Values.kafka.caSecret }}
- {name: kafka-ca, mountPath: /etc/kafka, readOnly: true}
{{- end }}
{{- end }}
