# docker compose up: a server on built-in data, and a trainer that trains through it. See docs/deployment.md.
name: batchwire

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile

x-trainer: &trainer
  command: demo --url http://server:8470
  environment:
    BATCHWIRE_TOKEN: ${BATCHWIRE_TOKEN:-}
  healthcheck: {disable: true}
  init: true
  depends_on:
    server: {condition: service_healthy}

services:
  server:
    hostname: server  # With no token, the server answers only to its own names.
    build:
      <<: *build
      args:
        PACKAGES: ${BATCHWIRE_PACKAGES:-}
    entrypoint: [sh, /opt/batchwire/serve-published.sh]
    command: ${BATCHWIRE_TARGETS:-batchwire_server.pipeline.demo:train batchwire_server.pipeline.demo:test}
    environment:
      BATCHWIRE_TOKEN: ${BATCHWIRE_TOKEN:-}
      PUBLISHED_ON: ${BATCHWIRE_ADDRESS:-127.0.0.1}:${BATCHWIRE_PORT:-8470}
    ports:
      - ${BATCHWIRE_ADDRESS:-127.0.0.1}:${BATCHWIRE_PORT:-8470}:8470
    volumes:
      - ${BATCHWIRE_DATA:-data}:/data:ro
      - cache:/cache
    init: true

  trainer:
    <<: *trainer
    build: *build

  # docker compose up trainer-gpu
  trainer-gpu:
    <<: *trainer
    profiles: [gpu]
    build:
      <<: *build
      args:
        TORCH_INDEX: ""
    command: demo --url http://server:8470 --device cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  data:
  cache:
