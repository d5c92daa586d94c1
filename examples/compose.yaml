# PostgreSQL, two replicas of the server, and a worker. docs/operations.md has the steps.
x-replica: &replica
  build:
    context: ..
    dockerfile_inline: |
      FROM python:3.14-slim
      COPY pyproject.toml README.md /source/
      COPY peft_loraxs /source/peft_loraxs
      RUN pip install --no-cache-dir "/source[serve,postgres,feedback]"
  command: loraxs serve --host 0.0.0.0 --training_workers 0 --adapter postgresql://loraxs@database/loraxs?bank=users
  environment:
    PGPASSWORD: ${PGPASSWORD:?}
    LORAXS_API_KEY: ${LORAXS_API_KEY:?}
    HF_HOME: /cache
  volumes: ["cache:/cache"]
  depends_on:
    database: {condition: service_healthy}
  restart: on-failure
  stop_grace_period: 40s

services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: loraxs
      POSTGRES_PASSWORD: ${PGPASSWORD:?}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "loraxs"]
      interval: 2s
      retries: 30
  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]
  replica-2:
    <<: *replica
    ports: ["127.0.0.1:8002:8000"]
  worker:
    <<: *replica
    command: loraxs worker --adapter postgresql://loraxs@database/loraxs?bank=users

volumes:
  cache:
  database:
