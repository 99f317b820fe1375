"""A folder as a web server on loopback, with a delay before each answer. S3's clients can read from it too."""

import asyncio
import socket
import subprocess
import sys
from pathlib import Path

_servers = []  # Each ends when its input is closed, which is when this process ends.


def served(folder: Path, delay: float) -> str:
    """Its URL. It runs in a process of its own."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-m", __name__, str(listener.fileno()), str(folder), str(delay)]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[listener.fileno()])
        _servers.append(server)
        server.stdout.readline()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def serve(listener: socket.socket, folder: Path, delay: float) -> None:
    from aiohttp import web

    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        await asyncio.sleep(delay)
        path = (folder / request.path.lstrip("/")).resolve()
        return web.FileResponse(path) if path.is_relative_to(folder) and path.is_file() else web.Response(status=404)

    await asyncio.get_running_loop().create_server(web.Server(answer, access_log=None), sock=listener, backlog=1024)
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]).resolve(), float(sys.argv[3])))
