# Tiltyard on Kafka and S3, with engines on this machine's CPUs:
#   export TILTYARD_TOKEN=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --build
# Every port is published on loopback only.
name: tiltyard

x-tiltyard: &tiltyard
  build: {context: .., dockerfile: deploy/Dockerfile, target: engine}
  environment:
    TILTYARD_HOME: /data
    TILTYARD_HOST: 0.0.0.0
    TILTYARD_TOKENS: '{"operator": {"role": "operator", "token": "${TILTYARD_TOKEN:?set it to 16 characters or more}"}}'
    TILTYARD_BUS: kafka://kafka:19092
    TILTYARD_STORE: s3://tiltyard/artifacts
    TILTYARD_S3_ENDPOINT_URL: http://s3:8333
    AWS_ACCESS_KEY_ID: tiltyard
    AWS_SECRET_ACCESS_KEY: ${TILTYARD_TOKEN}
    AWS_DEFAULT_REGION: us-east-1
    HF_TOKEN: ${HF_TOKEN:-}

services:
  kafka:
    image: apache/kafka:4.1.0
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-topics.sh", "--bootstrap-server", "kafka:19092", "--list"]
      interval: 10s
      timeout: 20s
      retries: 12

  s3:
    image: chrislusf/seaweedfs:4.18
    command: [server, -dir=/data, -s3, -master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=0]
    volumes: ["s3:/data"]
    environment:
      AWS_ACCESS_KEY_ID: tiltyard
      AWS_SECRET_ACCESS_KEY: ${TILTYARD_TOKEN}

  bucket:
    <<: *tiltyard
    depends_on: [s3]
    restart: on-failure:20
    entrypoint: [python, -c]
    command:
      - |
        import boto3
        s3 = boto3.client("s3", endpoint_url="http://s3:8333")
        s3.list_buckets()["Buckets"] or s3.create_bucket(Bucket="tiltyard")

  # One container, because local engines are processes that every service must be able to see.
  tiltyard:
    <<: *tiltyard
    command: [up]
    init: true
    stop_grace_period: 60s
    ports: ["127.0.0.1:8700:8700"]
    volumes: ["tiltyard:/data"]
    depends_on:
      kafka: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

volumes: {kafka: {}, s3: {}, tiltyard: {}}
