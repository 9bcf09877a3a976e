"""The processes that jobs run in, on this machine or a cluster."""
