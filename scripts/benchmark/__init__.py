"""Benchmarks against other limiters. docs/benchmarks.md gives the method and the figures."""
