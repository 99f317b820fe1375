"""An HTTP server on loopback, in a process that ends with this one."""

import asyncio
import socket
import subprocess
import sys

BODY = bytes(16 << 10)


class Server:
    def __init__(self, delay: float) -> None:
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-m", __name__, str(listener.fileno()), str(delay)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])


async def serve(listener: socket.socket, delay: float) -> None:
    from aiohttp import web

    async def answer(request: web.BaseRequest) -> web.Response:
        await asyncio.sleep(delay)
        return web.Response(body=BODY)

    await asyncio.get_running_loop().create_server(web.Server(answer, access_log=None), sock=listener, backlog=1024)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2])))
