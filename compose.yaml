# `docker compose up` serves on 127.0.0.1:9090. docs/deploy.md lists the variables.

x-token: &token
  FARCALL_TOKEN: ${FARCALL_TOKEN:-}
  FARCALL_TOKEN_FILE: ${FARCALL_TOKEN_FILE:+/run/secrets/token}

x-server: &server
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
    environment:
      <<: *token
      FARCALL_PUBLISHED_PORT: ${FARCALL_PORT:-9090}
      FARCALL_DIRECT_PORT: ${FARCALL_DIRECT_PORT:-9091}
    ports:
      - "127.0.0.1:${FARCALL_PORT:-9090}:9090"
      # A project that moves only FARCALL_PORT must not take another's 9091. It gets a spare port
      # from 19091-19999, which no client dials.
      - "127.0.0.1:${FARCALL_DIRECT_PORT:-${FARCALL_PORT:+1}9091${FARCALL_PORT:+-19999}}:${FARCALL_DIRECT_PORT:-9091}"
    volumes: ["data:/var/lib/farcall"]

  farcall-gpu:
    <<: *server
    profiles: [gpu]
    image: ${FARCALL_IMAGE:-farcall}-cuda
    build:
      context: .
      args: [BASE_IMAGE, EXTRAS=cuda]
    command: [serve, --target, cuda, --target, llvm]
    environment:
      <<: *token
      FARCALL_PUBLISHED_PORT: ${FARCALL_GPU_PORT:-9190}
      FARCALL_DIRECT_PORT: ${FARCALL_GPU_DIRECT_PORT:-9191}
    ports:
      - "127.0.0.1:${FARCALL_GPU_PORT:-9190}:9090"
      - "127.0.0.1:${FARCALL_GPU_DIRECT_PORT:-${FARCALL_GPU_PORT:+1}9191${FARCALL_GPU_PORT:+-19999}}:${FARCALL_GPU_DIRECT_PORT:-9191}"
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
