async def used(limiter, key="k"):
    """The usage under a limiter's one limit."""
    (usage,) = (await limiter.usage(key)).values()
    return usage.used
