"""`@batchwire.offload`, which turns a call that builds loaders into a request to the server that runs it."""
