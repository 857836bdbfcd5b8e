"""The process group: rendezvous, device placement, collectives and failure detection."""
