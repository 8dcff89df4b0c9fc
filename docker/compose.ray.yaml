# docker compose -f compose.ray.yaml up: a server whose workers run on two Ray nodes, and a trainer.
# Access to Ray is the right to run code, so it has a token of its own, and none of its ports is published.
name: batchwire-ray

x-ray: &ray
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      EXTRAS: ray,s3
      PACKAGES: ${BATCHWIRE_PACKAGES:-}
  shm_size: 2gb  # For Ray's object store. batchwire itself needs none.

x-ray-token: &ray-token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN_PATH: /cache/ray-token

services:
  # The server is a Ray driver, so it needs a node beside it. That node is the head, and offers no CPU.
  server:
    <<: *ray
    extends: {file: compose.yaml, service: server}
    entrypoint:
      - sh
      - -ec
      - |
        sh /opt/batchwire/ray-node.sh --head --num-cpus 0 --include-dashboard false
        exec sh /opt/batchwire/serve-published.sh "$$@"
      - server
    environment:
      <<: *ray-token
      BATCHWIRE_RAY: auto
      BATCHWIRE_MIN_WORKERS: ${BATCHWIRE_MIN_WORKERS:-2}
      BATCHWIRE_WORKERS: ${BATCHWIRE_WORKERS:-4}

  # More of them: --scale node=8, with BATCHWIRE_WORKERS raised to match.
  node:
    <<: *ray
    entrypoint: [sh, /opt/batchwire/ray-node.sh]
    command: --address server:6379 --num-cpus ${BATCHWIRE_NODE_CPUS:-2} --block
    environment: *ray-token
    volumes:
      - ${BATCHWIRE_DATA:-data}:/data:ro
      - cache:/cache
    scale: 2
    healthcheck: {disable: true}
    init: true
    restart: on-failure
    depends_on: [server]

  trainer:
    extends: {file: compose.yaml, service: trainer}

volumes:
  data:
  cache:
