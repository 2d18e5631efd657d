"""Follows a provider's reports once, as an HTTP client's integration does."""

from distlimit_async._engine.following import floors_for


async def follow(permit, reports, headroom=0):
    await floors_for(permit, reports, headroom).apply()
