{{- range $name, $service := .Values.services }}
{{- $scaled := and $service.autoscaling (or $.Values.keda.enabled (eq $name "gateway")) }}
{{- $keys := and (ne $name "quantizer") $.Values.endpointSecrets }}
{{- $webhooks := and (eq $name "reaper") $.Values.webhookSecrets }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "tiltyard.labels" $ | nindent 4 }}
spec:
  {{- if not $scaled }}
  replicas: {{ $service.replicas | default (max 1 (dig "autoscaling" "min" 1 $service)) }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "tiltyard.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $name }}
  template:
    metadata:
      labels:
        {{- include "tiltyard.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $name }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8700"}
    spec:
      {{- include "tiltyard.pod" $ | nindent 6 }}
      serviceAccountName: {{ $.Release.Name }}-{{ $name }}
      automountServiceAccountToken: {{ ne $name "quantizer" }}
      terminationGracePeriodSeconds: {{ add $.Values.settings.shutdown_seconds 15 }}
      nodeSelector: {{ $service.nodeSelector | default dict | toJson }}
      tolerations: {{ $service.tolerations | default list | toJson }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tiltyard.labels" $ | nindent 14 }}
              app.kubernetes.io/component: {{ $name }}
      containers:
        - name: {{ $name }}
          image: {{ $service.image | default $.Values.image | required "Set image." | quote }}
          args: [run, {{ $name }}]
          {{- include "tiltyard.confined" $ | nindent 10 }}
          env:
            {{- include "tiltyard.env" $ | nindent 12 }}
            {{- with $keys := $service.s3Secret | default $.Values.s3.secret }}
            {{- range $key := list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            {{- include "tiltyard.fromSecret" (list $key $keys $key) | nindent 12 }}
            {{- end }}
            {{- end }}
            {{- if eq $name "gateway" }}
            {{- $secret := required "Set tokensSecret." $.Values.tokensSecret }}
            {{- include "tiltyard.fromSecret" (list "TILTYARD_TOKENS" $secret "tokens") | nindent 12 }}
            {{- end }}
            {{- if and (eq $name "quantizer") $.Values.hubSecret }}
            {{- include "tiltyard.fromSecret" (list "HF_TOKEN" $.Values.hubSecret "token") | nindent 12 }}
            {{- end }}
            {{- with $service.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports: [{name: http, containerPort: 8700}]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          {{- if eq $name "gateway" }}
          # Requests keep coming until the Service has seen that the pod is leaving.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          {{- end }}
          resources: {{ toJson $service.resources }}
          volumeMounts:
            {{- include "tiltyard.mounts" $ | nindent 12 }}
            {{- if $keys }}
            - {name: endpoint-keys, mountPath: /etc/endpoints, readOnly: true}
            {{- end }}
            {{- if $webhooks }}
            - {name: webhooks, mountPath: /etc/webhooks, readOnly: true}
            {{- end }}
            {{- with $service.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "tiltyard.volumes" $ | nindent 8 }}
        {{- with $keys }}
        # A Secret that is missing stops only its own endpoint, and no pod.
        - name: endpoint-keys
          projected:
            sources:
              {{- range $endpoint, $secret := . }}
              - secret:
                  name: {{ quote $secret }}
                  optional: true
                  items: [{key: api_key, path: {{ quote $endpoint }}}]
              {{- end }}
        {{- end }}
        {{- with $webhooks }}
        # A Secret that is missing stops only its own receiver, and no pod.
        - name: webhooks
          projected:
            sources:
              {{- range $receiver, $secret := . }}
              - secret:
                  name: {{ quote $secret }}
                  optional: true
                  items:
                    - {key: url, path: "{{ $receiver }}/url"}
                    - {key: secret, path: "{{ $receiver }}/secret"}
              {{- end }}
        {{- end }}
        {{- with $service.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
