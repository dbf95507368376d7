"""What the long-running services share: environment variables, a Prometheus endpoint and periodic threads."""

import ipaddress
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server

from dynsc.errors import DynscError, get_first_line

TOKEN_VARIABLE = "DYNSC_TOKEN"
SERVER_VARIABLE = "DYNSC_SERVER"
REDIS_VARIABLE = "DYNSC_REDIS"

logger = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`. Names are not resolved."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@contextmanager
def serve_metrics(registry: CollectorRegistry, host: str, port: int | None) -> Iterator[None]:
    """Serve `registry` to Prometheus. Port 0 selects a free port, and None serves nothing."""
    if port is None:
        yield
        return
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise DynscError(f"can't serve metrics on {host} port {port}: {get_first_line(error)}") from error
    try:
        logger.info("Metrics on %s port %d.", host, server.server_port)
        yield
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def run_periodically(function: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `function` on a thread, immediately and then at intervals of `seconds`, until the block exits."""
    stopped = threading.Event()

    def call_repeatedly() -> None:
        function()
        while not stopped.wait(seconds):
            function()

    thread = threading.Thread(target=call_repeatedly, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
