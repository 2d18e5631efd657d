"""Waiting for a turn, in this process. Start with scheduler.py, which has the invariants.

What processes know of each other's waiters is in `_core/rules/queue.py`.
"""
