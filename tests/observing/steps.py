import asyncio


async def recover(server, limiter):
    """Start the server again, and call until one call reaches it."""
    server.start()
    async with asyncio.timeout(30):
        while (await limiter.try_acquire()).degraded:
            await asyncio.sleep(0.05)
