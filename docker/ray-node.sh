#!/bin/sh
# `ray start` for a container, with nothing reported to anyone.
set -eu
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere:
# Without this file a head asks cloud metadata addresses where it runs, even with usage statistics off.
echo '{}' > "$HOME/ray_bootstrap_config.yaml"
# The first node to start makes the cluster's token, in a volume that the others mount too. `ln` lets only one win.
draft=$(mktemp "$RAY_AUTH_TOKEN_PATH.XXXXXX")
python -c 'import secrets; print(secrets.token_hex(32), end="")' > "$draft"
ln "$draft" "$RAY_AUTH_TOKEN_PATH" 2> /dev/null || true
rm "$draft"
address=$(python -c 'import socket; print(socket.gethostbyname(socket.gethostname()))')
exec ray start --node-ip-address "$address" --object-store-memory 1000000000 "$@"
