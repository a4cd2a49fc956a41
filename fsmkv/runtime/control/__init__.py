"""The control connections: dialling, answering, the handshake, and messages."""
