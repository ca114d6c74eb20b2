# Serves other hosts over TLS: `docker compose -f compose.yaml -f compose.tls.yaml up`.
# With FARCALL_TLS_CLIENT_CA, clients need a certificate as well as the token.

x-tls: &tls
  environment:
    FARCALL_TLS_CERT: /run/secrets/tls-cert
    FARCALL_TLS_KEY: /run/secrets/tls-key
    FARCALL_TLS_CLIENT_CA: ${FARCALL_TLS_CLIENT_CA:+/run/secrets/tls-client-ca}
  secrets: [tls-cert, tls-key, tls-client-ca]

services:
  farcall:
    <<: *tls
    ports: !override ["${FARCALL_BIND:-0.0.0.0}:${FARCALL_PORT:-9090}:9090"]

  farcall-gpu:
    <<: *tls
    ports: !override ["${FARCALL_BIND:-0.0.0.0}:${FARCALL_GPU_PORT:-9190}:9090"]

secrets:
  tls-cert:
    file: ${FARCALL_TLS_CERT:?name the file of the server's certificate}
  tls-key:
    file: ${FARCALL_TLS_KEY:?name the file of the server's key}
  tls-client-ca:
    file: ${FARCALL_TLS_CLIENT_CA:-/dev/null}
