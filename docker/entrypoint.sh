#!/bin/sh
# The `farcall` command. Given no token, it makes one once and keeps it on the volume.
set -eu
if [ -z "${FARCALL_TOKEN:-}${FARCALL_TOKEN_FILE:-}" ]; then
    export FARCALL_TOKEN_FILE=/var/lib/farcall/token
    if [ ! -s "$FARCALL_TOKEN_FILE" ]; then
        (umask 077 && python3 -c 'import secrets; print(secrets.token_hex())' >"$FARCALL_TOKEN_FILE")
    fi
fi
exec /opt/farcall/bin/farcall "$@"
