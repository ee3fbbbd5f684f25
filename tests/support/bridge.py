"""Relay connections: `bridge.py FROM TO`, each a loopback port or the path of a unix socket.

Two of these carry the API server into a node's private network namespace.
"""

import asyncio
import contextlib
import sys


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


async def _serve(source: str, target: str) -> None:
    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if target.isdigit():
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(target))
            else:
                far_reader, far_writer = await asyncio.open_unix_connection(target)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    if source.isdigit():
        server = await asyncio.start_server(relay, "127.0.0.1", int(source))
    else:
        server = await asyncio.start_unix_server(relay, source)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], sys.argv[2]))
