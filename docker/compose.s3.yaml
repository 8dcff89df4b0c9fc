# docker compose -f compose.s3.yaml up: an S3 store, a step that fills it with shards, a server that streams them, and a
# trainer. See docs/object-stores.md.
name: batchwire-s3

x-keys: &keys  # The store's port is not published, so only these services can use them.
  AWS_ACCESS_KEY_ID: ${STORE_KEY:-example}
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:-example-secret}

x-store-client: &store-client
  <<: *keys
  AWS_ENDPOINT_URL: http://store:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-example: &example
  build:
    context: ..
    dockerfile: docker/Dockerfile
  volumes:
    - ../docs/examples:/data:ro
  healthcheck: {disable: true}
  init: true

services:
  store:
    image: docker.io/chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    # Only the S3 port asks for keys, so the other parts stay on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=256
      -volume.preStopSeconds=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    environment: *keys
    volumes:
      - shards:/data

  upload:
    <<: *example
    entrypoint:  # The store takes some seconds to start.
      - sh
      - -c
      - for attempt in 1 2 3 4 5; do sleep 3; python upload_shards.py s3://corpus/python && exit; done; exit 1
    environment: *store-client
    depends_on: [store]

  server:
    extends: {file: compose.yaml, service: server}
    command: s3://corpus/python/*.parquet --stream --text text --pack 64
    environment: *store-client
    depends_on:
      upload: {condition: service_completed_successfully}

  trainer:
    <<: *example
    entrypoint: [python, stream_from_s3.py, "http://server:8470"]
    environment:
      BATCHWIRE_TOKEN: ${BATCHWIRE_TOKEN:-}
    depends_on:
      server: {condition: service_healthy}

volumes:
  shards:
  data:
  cache:
