import asyncio


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def recover(server, limiter):
    """Start the server again, and call until one call reaches it."""
    server.start()
    async with asyncio.timeout(30):
        while (await limiter.try_acquire()).degraded:
            await asyncio.sleep(0.05)
