"""The wire format: settings, frames and the batch codec. No I/O. `docs/protocol.md` is the specification."""
