# KEDA needs the topics before any quantizer has run.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-topics
  labels: {{- include "tiltyard.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 4
  template:
    spec:
      {{- include "tiltyard.pod" . | nindent 6 }}
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: topics
          image: {{ required "Set image." .Values.image | quote }}
          args: [create-topics]
          {{- include "tiltyard.confined" . | nindent 10 }}
          env: {{- include "tiltyard.env" . | nindent 12 }}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          volumeMounts: {{- include "tiltyard.mounts" . | nindent 12 }}
      volumes: {{- include "tiltyard.volumes" . | nindent 8 }}
