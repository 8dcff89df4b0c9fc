"""The bound on the server's buffers: who may have memory, and how it is taken back from a trainer that has stalled."""
