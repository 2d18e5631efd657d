"""Looks up the servers of a Sentinel service or a cluster, on an event loop."""
