"""A TCP relay on loopback that delays each direction: `relay PORT UPSTREAM_PORT SECONDS`."""

import asyncio
import sys

port, upstream_port, delay = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])


class Side(asyncio.Protocol):
    """Queues what it reads, and hands it to the other side in order once it is due."""

    def __init__(self, other=None):
        self.other = other
        self.queue = asyncio.Queue()

    def connection_made(self, transport):
        self.transport = transport
        self.task = asyncio.ensure_future(self.forward())

    def data_received(self, data):
        self.queue.put_nowait((loop.time() + delay, data))

    def connection_lost(self, error):
        self.data_received(None)

    async def forward(self):
        if self.other is None:
            _, self.other = await loop.create_connection(
                lambda: Side(self), "127.0.0.1", upstream_port
            )
        while True:
            due, data = await self.queue.get()
            await asyncio.sleep(due - loop.time())
            if data is None:
                return self.other.transport.close()
            self.other.transport.write(data)


loop = asyncio.new_event_loop()
loop.run_until_complete(loop.create_server(Side, "127.0.0.1", port, backlog=1024))
loop.run_forever()
