"""Running the app: in the foreground for `dynsc serve`, or on a thread beside a trainer."""

import gc
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from dynsc.errors import DynscError
from dynsc.utils.services import TOKEN_VARIABLE, is_loopback
from dynsc_reward_server.settings import Lifecycle


def bind_socket(host: str, port: int, token: str | None) -> socket.socket:
    """Bind, unless that would offer the server to other machines without a token."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not token and not is_loopback(str(address[0])):
            raise DynscError(f"set {TOKEN_VARIABLE} to listen on {host}, which other machines can reach")
        # asyncio turns off Nagle's delay, 40 ms a reply, only on sockets that name TCP as their protocol.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except OSError as error:
        raise DynscError(f"can't listen on {host}:{port}: {error.strerror}") from error


def get_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, *, exits_on_fault: bool) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning"))
        self.lifecycle: Lifecycle = getattr(app.state, "lifecycle", Lifecycle())
        self.lifecycle.is_stopping, self.lifecycle.exits_on_fault = False, exits_on_fault

    async def on_tick(self, counter: int) -> bool:
        """Whether to shut down."""
        must_restart = self.lifecycle.exits_on_fault and self.lifecycle.device_fault is not None
        self.lifecycle.is_stopping = await super().on_tick(counter) or must_restart
        return self.lifecycle.is_stopping


def serve_app(app: FastAPI, listener: socket.socket) -> None:
    """Serve until a signal arrives, or raise `DeviceFaultError` so that a supervisor restarts the process."""
    gc.freeze()  # otherwise each full collection traverses the libraries' objects, and delays every response
    server = _Server(app, exits_on_fault=True)
    server.run([listener])
    if server.lifecycle.device_fault:
        raise server.lifecycle.device_fault


@contextmanager
def serve_in_background(app: FastAPI) -> Iterator[str]:
    """Serve on a free loopback port until the block ends, and yield the URL."""
    with bind_socket("127.0.0.1", 0, token=None) as listener:
        server = _Server(app, exits_on_fault=False)
        thread = threading.Thread(target=server.run, args=([listener],), name="reward-server", daemon=True)
        url = get_url(listener)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
