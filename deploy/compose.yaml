# One worker (Python 3.15, from the Dockerfile) with Kafka and PostgreSQL, reachable from this host only. See docs/deploying.md.
name: plantwatch

services:
  worker:
    build: {context: .., dockerfile: deploy/Dockerfile}
    image: plantwatch
    hostname: worker  # the instance name derives from it, and must be stable when the container is recreated
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    ports: ["127.0.0.1:6066:6066"]
    volumes: ["./compose/${COMPOSE_PROFILES:-kafka}.toml:/data/plantwatch.toml:ro"]
    environment:
      PLANTWATCH_BROKERS: kafka:19092
      PLANTWATCH_DB: postgresql+psycopg://plantwatch@postgres/plantwatch
      PGPASSWORD: ${DB_PASSWORD:?choose a password for the database}
      PLANTWATCH_WEB__TOKEN: ${CONSOLE_TOKEN:?choose a password of 16 or more characters for the console}
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:6066/healthz')"]
      start_period: 60s
    depends_on:
      sensors-topic: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}

  kafka:
    image: apache/kafka:4.2.1
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      start_period: 60s

  sensors-topic:
    image: apache/kafka:4.2.1
    command: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --create --if-not-exists --topic sensors --partitions 12
    depends_on:
      kafka: {condition: service_healthy}

  mosquitto:
    profiles: [mqtt]  # set COMPOSE_PROFILES=mqtt, which also selects the worker's settings file
    image: eclipse-mosquitto:2
    restart: unless-stopped
    ports: ["127.0.0.1:1883:1883"]
    volumes: ["./compose/mosquitto.conf:/mosquitto/config/mosquitto.conf:ro", "mosquitto:/mosquitto/data"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    volumes: ["postgres:/var/lib/postgresql/data"]
    environment:
      POSTGRES_USER: plantwatch
      POSTGRES_PASSWORD: ${DB_PASSWORD:?choose a password for the database}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, plantwatch]
      interval: 5s
      start_period: 60s

volumes:
  kafka:
  mosquitto:
  postgres:
