# Kafka, simulated sensors and two workers that share one job: `docker compose up --build`.
# The workers' pages are at http://localhost:8080 and :8081, and Kafka is at localhost:9092.
# MQTT to PostgreSQL, with no Kafka: `docker compose --profile mqtt up --build mqtt-worker`.
# Its page is at http://localhost:8082, mosquitto at localhost:1883 and PostgreSQL at localhost:5432.
name: streamjoin

x-streamjoin: &streamjoin
  build: .
  init: true
  cap_drop: [ALL]
  environment:
    STREAMJOIN_LOG_FORMAT: json

x-worker: &worker
  <<: *streamjoin
  # 0.0.0.0 is the container's own network; `ports` keeps the page on the host's loopback.
  command: run examples/deployed.py --brokers kafka:19092 --parallelism 2 --http 0.0.0.0:8080
  restart: unless-stopped
  # Time for the last snapshot.
  stop_grace_period: 30s
  depends_on:
    topics:
      condition: service_completed_successfully
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as web; web.urlopen("http://127.0.0.1:8080/healthz", timeout=4)
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:19093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:19093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: /opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server kafka:19092 > /dev/null
      interval: 10s
      timeout: 10s
      start_period: 60s

  # A job refuses an input that does not exist, so one reading of each kind makes the topics first.
  topics:
    <<: *streamjoin
    command: simulate temperature humidity --brokers kafka:19092 --partitions 2 --rows 1 --rate 1
    depends_on:
      kafka:
        condition: service_healthy

  sensors:
    <<: *streamjoin
    command: simulate temperature humidity --brokers kafka:19092 --rooms 12 --disorder 1s
    restart: unless-stopped
    depends_on:
      topics:
        condition: service_completed_successfully

  worker-1:
    <<: *worker
    ports: ["127.0.0.1:8080:8080"]

  worker-2:
    <<: *worker
    ports: ["127.0.0.1:8081:8080"]

  mosquitto:
    profiles: [mqtt]
    image: eclipse-mosquitto:2
    command: mosquitto -c /mosquitto-no-auth.conf
    restart: unless-stopped
    ports: ["127.0.0.1:1883:1883"]

  postgres:
    profiles: [mqtt]
    image: postgres:17
    restart: unless-stopped
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-streamjoin}

  mqtt-sensors:
    <<: *streamjoin
    profiles: [mqtt]
    command: simulate temperature --rooms 12 --disorder 1s -o mqtt://mosquitto:1883/plant/{room}
    restart: unless-stopped
    depends_on: [mosquitto]

  # It waits for its servers by itself.
  mqtt-worker:
    <<: *worker
    profiles: [mqtt]
    command: >-
      reduce mqtt://mosquitto:1883/plant/+ --key room,sensor --time ts --drop-duplicates
      --window 5s --lateness 2s --agg count,mean:value --state state --http 0.0.0.0:8080
      -o postgresql://postgres@postgres:5432/postgres?table=temperature
    environment:
      STREAMJOIN_LOG_FORMAT: json
      PGPASSWORD: ${POSTGRES_PASSWORD:-streamjoin}
    ports: ["127.0.0.1:8082:8080"]
    volumes: ["state:/home/streamjoin/state"]
    depends_on: [mosquitto, postgres, mqtt-sensors]

volumes:
  kafka:
  postgres:
  state:
