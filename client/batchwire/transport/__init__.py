"""The HTTP transport: httpx builds the requests, and the responses are read straight off the socket."""
