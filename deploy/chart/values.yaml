# Built from deploy/Dockerfile, target `slim`. Required.
image: ""
imagePullSecrets: []

kafka:
  # host:port, separated by commas. KEDA resolves them from its own namespace. Required.
  brokers: ""
  topicPrefix: tiltyard.
  tls: false
  # A Secret with `ca.crt`, for brokers whose authority is private.
  caSecret: ""
  # A Secret with `username` and `password`.
  saslSecret: ""
  # SCRAM-SHA-512, SCRAM-SHA-256, PLAIN or OAUTHBEARER.
  saslMechanism: SCRAM-SHA-512
  # For OAUTHBEARER. The Secret's `username` and `password` are the client's id and secret.
  oauthTokenUrl: ""
  oauthScope: ""

s3:
  # s3://bucket/folder. Required.
  store: ""
  # The services and the engines both get these two.
  endpoint: ""
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it empty to use a role,
  # through serviceAccountAnnotations.
  secret: ""
  # The same for the engines, which need only read.
  engineSecret: ""

serviceAccountAnnotations: {}
engineServiceAccountAnnotations: {}

# A Secret whose key `tokens` is the `tokens` setting, as JSON. Required.
tokensSecret: ""
# A Secret whose key `token` reads private repos on the Hub. Only the quantizer gets it.
hubSecret: ""
# For each of settings.endpoints that needs a key, a Secret whose key `api_key` holds it, as
# `gpt: openai`. The quantizer gets none, and a changed key needs no restart.
endpointSecrets: {}
# For each of settings.webhooks, a Secret, as `ci: ci-webhook`. Its key `secret` holds the signing
# secrets, and its key `url` the URL if the settings have none. Only the reaper gets them, and a
# change needs no restart.
webhookSecrets: {}

# Any setting of docs/settings.md, by its name. Helm sorts tables, so with several hardware
# classes set default_hardware too.
settings:
  shutdown_seconds: 60
  quantize_slots: 1
  check_slots: 8
  profile_slots: 2
  safety_slots: 4
  evaluation_slots: 2
  # With none, there is one class, `l40s`: 8 NVIDIA L40S to serve, and 2 to profile.
  hardware: {}

# Each service may also have `image`, `nodeSelector`, `tolerations`, `env`, `volumes` and
# `volumeMounts`, and its own `s3Secret` or `serviceAccountAnnotations`. One that has `autoscaling`
# takes its replicas from there.
services:
  gateway:
    autoscaling: {min: 2, max: 10, cpuPercent: 70}
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {memory: 4Gi}
  quantizer:
    # For a GPU: the `cuda` image, and `nvidia.com/gpu: 1` among the limits.
    autoscaling: {min: 0, max: 6}
    resources:
      requests: {cpu: "4", memory: 2Gi}
      limits: {memory: 4Gi}
  deployer:
    # One acts, and one stands by.
    replicas: 2
    resources:
      requests: {cpu: 100m, memory: 384Mi}
      limits: {memory: 1Gi}
  stress:
    autoscaling: {min: 1, max: 6}
    resources:
      requests: {cpu: "1", memory: 512Mi}
      limits: {memory: 2Gi}
  scorer:
    autoscaling: {min: 1, max: 6, votesPerReplica: 50000}
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {memory: 3Gi}
  reaper:
    replicas: 2
    resources:
      requests: {cpu: 100m, memory: 384Mi}
      limits: {memory: 1Gi}

keda:
  # Without KEDA, each service that it would scale has one replica, or its `min`, and engines
  # are scaled on their CPU use.
  enabled: true
  # Where KEDA's operator runs. The network policy lets it read the engines' metrics.
  namespace: keda
  cooldownSeconds: 300

networkPolicy:
  # Lets only Tiltyard's services and KEDA reach the engines.
  enabled: true
  # Others who may, such as Prometheus.
  alsoFrom: []
  # Egress rules that let the reaper reach the webhooks' receivers. Set them only where another
  # policy already limits its egress, since otherwise they would be all that it may reach.
  webhookEgress: []

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  operator: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  labels: {}
