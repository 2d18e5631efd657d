"""Limiting under faults, on real servers."""
