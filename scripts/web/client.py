"""An HTTP client for making load. httpx would need more of the machine than the server does."""

import asyncio
import re
from urllib.parse import urlsplit

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


class Client:
    """Opens a connection whenever all of its others are busy, and keeps them."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def get(self, path: str, user: int) -> tuple[int, bytes]:
        """The reply's status and head."""
        host, port = self._address.hostname, self._address.port
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection(host, port)
        )
        writer.write(f"GET {path} HTTP/1.1\r\nhost: {host}\r\nuser: {user}\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(_LENGTH.search(head)[1]))
        self._idle.append((reader, writer))
        return int(head.split(maxsplit=2)[1]), head

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()


def user_of(scope: dict) -> str:
    return dict(scope["headers"])[b"user"].decode()
