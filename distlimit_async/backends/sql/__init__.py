"""Counts kept in one table of SQLite or PostgreSQL.

A batch of calls is one transaction: the shared rules run on the rows that the calls can touch, and
the rows that changed are written. A process remembers the rows that it last saw, and loads them
again only if another has written since.
"""
