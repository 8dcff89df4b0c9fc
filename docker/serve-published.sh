#!/bin/sh
# `batchwire serve` under Compose. In a container the server listens on every address, so what decides whether it
# needs a token is the address that its port is published on.
set -eu
if [ -z "${BATCHWIRE_TOKEN:-}" ]; then
    if [ "${PUBLISHED_ON%:*}" != 127.0.0.1 ]; then
        echo "error: The port is published on $PUBLISHED_ON, so set BATCHWIRE_TOKEN too." >&2
        exit 1
    fi
    export BATCHWIRE_NO_AUTH=true
fi
echo "Outside Compose's network, this server is at $PUBLISHED_ON." >&2
exec batchwire serve "$@"
