# docker compose -f compose.replicas.yaml up: three identical servers, and a trainer that draws on all of them.
name: batchwire-replicas

services:
  server:
    extends: &server {file: compose.yaml, service: server}

  replica-2:
    extends: *server
    hostname: replica-2
    environment:
      PUBLISHED_ON: ${BATCHWIRE_ADDRESS:-127.0.0.1}:8471
    ports: !override
      - ${BATCHWIRE_ADDRESS:-127.0.0.1}:8471:8470

  replica-3:
    extends: *server
    hostname: replica-3
    environment:
      PUBLISHED_ON: ${BATCHWIRE_ADDRESS:-127.0.0.1}:8472
    ports: !override
      - ${BATCHWIRE_ADDRESS:-127.0.0.1}:8472:8470

  trainer:
    extends: {file: compose.yaml, service: trainer}
    command: demo --url http://server:8470 --url http://replica-2:8470 --url http://replica-3:8470
    depends_on:
      replica-2: {condition: service_healthy}
      replica-3: {condition: service_healthy}

volumes:
  data:
  cache:
