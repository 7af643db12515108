"""A TCP relay on loopback that can be cut, stalled and slowed, to stand between the farm and one of its services."""

import asyncio
import contextlib
import threading


class Link:
    def __init__(self, service_port):
        self._service_port = service_port
        self._transports = set()
        self._is_cut = self._is_stalled = False
        self._delay = 0
        self._loop = asyncio.new_event_loop()
        listener = self._loop.run_until_complete(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.port = listener.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def cut(self):
        """Reset every connection, and each new one."""
        self._is_cut = True
        self._loop.call_soon_threadsafe(lambda: [each.abort() for each in list(self._transports)])

    def stall(self):
        """Keep the connections open and pass nothing on, as a frozen service would."""
        self._is_stalled = True

    def slow(self, seconds):
        self._delay = seconds

    def mend(self):
        self._is_cut = self._is_stalled = False
        self._delay = 0

    async def _relay(self, reader, writer):
        ends = [writer.transport]
        with contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._service_port)
            ends.append(far_writer.transport)
            self._transports.update(ends)
            if not self._is_cut:
                await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        for end in ends:
            end.abort()
        self._transports.difference_update(ends)

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                if self._delay:
                    await asyncio.sleep(self._delay)
                while self._is_stalled:
                    await asyncio.sleep(0.05)
                writer.write(data)
                await writer.drain()
