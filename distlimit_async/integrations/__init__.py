"""Adapters for other libraries. Each module imports its own, so import the one you need."""

from distlimit_async.integrations._http.exchange import headers_for

__all__ = ["headers_for"]
