"""An HTTP client that costs far less than the server, so that a rate is the server's own."""

import asyncio
import json
import re
import time
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

_LENGTH = re.compile(rb"content-length: (\d+)")


def request(path, key="", body=None):
    content = b"" if body is None else json.dumps(body).encode()
    lines = [f"{'POST' if content else 'GET'} {path} HTTP/1.1", "Host: localhost"]
    lines += [f"Authorization: Bearer {key}"] * bool(key)
    lines += ["Content-Type: application/json", f"Content-Length: {len(content)}"] * bool(content)
    return "\r\n".join([*lines, "", ""]).encode() + content


@asynccontextmanager
async def connection(url):
    """A function that sends a `request` and returns the body of its answer, which must be a 200."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)

    async def send(message):
        writer.write(message)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(_LENGTH.search(head)[1]))
        assert head.startswith(b"HTTP/1.1 200"), head + body
        return body

    try:
        yield send
    finally:
        writer.close()


async def rate(url, messages, seconds):
    """Answers a second, with one connection for each message, which it sends again and again."""

    async def repeat(send, message):
        count = 0
        while time.perf_counter() < began + seconds:
            await send(message)
            count += 1
        return count

    async with AsyncExitStack() as stack:
        senders = [await stack.enter_async_context(connection(url)) for _ in messages]
        began = time.perf_counter()
        counts = await asyncio.gather(*map(repeat, senders, messages))
        return sum(counts) / (time.perf_counter() - began)
