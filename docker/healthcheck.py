"""Exits with 0 once the server in this container has a worker ready. Imports no torch, so that it is quick."""

import http.client
import os
import ssl
import sys

port = int(port) if (port := os.environ.get("BATCHWIRE_PORT", "")).isdecimal() else 8470
# TLS may have been set in a file, so both are tried. A certificate names the outside host, and nothing secret is sent.
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
failures = []
for connection in (
    http.client.HTTPConnection("127.0.0.1", port, timeout=2),
    http.client.HTTPSConnection("127.0.0.1", port, timeout=2, context=tls),
):
    try:
        connection.request("GET", "/readyz")
        response = connection.getresponse()
    except (OSError, http.client.HTTPException) as error:
        failures.append(error)
    else:
        sys.exit(0 if response.status == 200 else response.read().decode())
sys.exit(f"Nothing answers on port {port}: {failures[0]}")
