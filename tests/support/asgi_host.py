"""Stands in for `inferry serve`, with uvicorn and the ASGI app for HTTP. gRPC, which ASGI cannot carry, is as ever."""

import argparse
import asyncio
import functools
import socket
from pathlib import Path

import uvicorn

import inferry
from inferry import service
from inferry.net.limits import Limits
from inferry.server import with_options


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--state-dir", type=Path)
    parser.add_argument("--max-jobs-mb", type=int, default=100)
    parser.add_argument("--max-request-mb", type=int, default=Limits.max_request_bytes >> 20)
    for flag in ("--allow-host", "--allow-url-host"):
        parser.add_argument(flag, type=lambda text: text.split(","), default=[])
    flags = parser.parse_args()
    server = inferry.AsyncServer(*flags.paths, allow_url_hosts=flags.allow_url_host, state_dir=flags.state_dir)
    # Only the command has these two settings.
    service.NetworkOptions = functools.partial(
        service.NetworkOptions, limits=Limits(max_request_bytes=flags.max_request_mb << 20)
    )
    with_options(server, max_jobs_bytes=flags.max_jobs_mb << 20)
    grpc = (await server.listen(http_port=0, grpc_port=0, allow_hosts=flags.allow_host)).grpc
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"HTTP  http://127.0.0.1:{listening.getsockname()[1]}\n  gRPC  {grpc}", flush=True)
        config = uvicorn.Config(server.asgi(allow_hosts=flags.allow_host), lifespan="on", log_level="warning")
        await uvicorn.Server(config).serve([listening])


if __name__ == "__main__":
    asyncio.run(main())
