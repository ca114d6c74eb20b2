# `docker compose up` serves on 127.0.0.1:9090. docs/deploy.md lists the variables.

x-server: &server
  environment:
    FARCALL_TOKEN: ${FARCALL_TOKEN:-}
    FARCALL_TOKEN_FILE: ${FARCALL_TOKEN_FILE:+/run/secrets/token}
  secrets: [token]
  # The image is built here, never fetched from whoever owns its name in a registry.
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: ${FARCALL_MEMORY:-8g}
  shm_size: 1g
  init: true
  restart: unless-stopped
  # Longer than the server's --drain-time.
  stop_grace_period: 30s

services:
  farcall:
    <<: *server
    image: ${FARCALL_IMAGE:-farcall}
    build:
      context: .
      args: [BASE_IMAGE, EXTRAS]
    ports: ["127.0.0.1:${FARCALL_PORT:-9090}:9090"]
    volumes: ["data:/var/lib/farcall"]

  farcall-gpu:
    <<: *server
    profiles: [gpu]
    image: ${FARCALL_IMAGE:-farcall}-cuda
    build:
      context: .
      args: [BASE_IMAGE, EXTRAS=cuda]
    command: [serve, --target, cuda, --target, llvm]
    ports: ["127.0.0.1:${FARCALL_GPU_PORT:-9190}:9090"]
    volumes: ["gpu-data:/var/lib/farcall"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  data:
  gpu-data:

secrets:
  token:
    file: ${FARCALL_TOKEN_FILE:-/dev/null}
