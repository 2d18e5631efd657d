"""Adapters for other libraries. Each module imports its own, so import the one you need."""
