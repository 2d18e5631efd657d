"""Measurements of the web integrations."""
