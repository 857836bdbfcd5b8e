"""Sharded embedding tables, and the transports through which a training step accesses their rows."""
