"""Run inside a test node: stand in for kube-proxy, for the `kubernetes` Service alone."""

import asyncio
import subprocess
import sys

from tests.support.bridge import _copy

SERVICE_IP = "10.96.0.1"


async def main(api_port):
    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", api_port)
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    await (await asyncio.start_server(relay, SERVICE_IP, 443)).serve_forever()


if __name__ == "__main__":
    subprocess.run(["ip", "address", "add", f"{SERVICE_IP}/32", "dev", "lo"], check=True)
    asyncio.run(main(int(sys.argv[1])))
