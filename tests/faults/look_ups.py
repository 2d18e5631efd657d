"""Makes a backend on Sentinel or Cluster look its servers up now, rather than in a second."""


def link_of(limiter):
    return limiter.backend._links.current()


async def look_up(limiter):
    await link_of(limiter)._start_look_up()


async def connections_for_look_ups(limiter, accepted):
    """By how much `accepted()` rises during five look-ups, once there has been one."""
    await look_up(limiter)
    before = accepted()
    for _ in range(5):
        await look_up(limiter)
    return accepted() - before
