"""Discovering the replicas of a reward server, and balancing requests over them."""

import random
import socket
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from dynsc.errors import DynscError
from dynsc.utils.services import is_loopback

DNS_CACHE_SECONDS = 5
"""How long resolved addresses are cached."""


@dataclass(eq=False)
class Replica:
    name: str
    """For messages: it contains no password."""
    url: str
    http: httpx.Client
    in_flight: int = 0
    last_used: float = 0.0
    cooldown_end_time: float = 0.0

    def start_cooldown(self, seconds: float) -> None:
        self.cooldown_end_time = time.monotonic() + seconds


class _Endpoint:
    """One URL. Each IPv4 address of its name is a replica, unless TLS or a proxy needs the name itself."""

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:  # its message may quote part of the password
            raise DynscError(
                "the reward server's address must look like http://[NAME:TOKEN@]HOST:PORT; "
                "percent-encode the token's punctuation"
            ) from None
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise DynscError("the reward server's address must start with http:// or https://")
        self.url = parsed.copy_with(userinfo=b"")
        # A proxy named in the environment can't reach our loopback, and must not see its token.
        self._is_direct = is_loopback(parsed.host) or (parsed.scheme == "http" and not _is_proxied(parsed))
        self.http = httpx.Client(
            auth=(parsed.username, parsed.password) if parsed.userinfo else None,
            headers={"Host": parsed.netloc.decode()}
            | ({"Authorization": f"Bearer {token}"} if token else {}),
            timeout=httpx.Timeout(timeout, connect=5),
            trust_env=not self._is_direct,
        )
        self._replicas: dict[httpx.URL, Replica] = {}
        self._dns_expiry_time = 0.0

    def list_replicas(self) -> list[Replica]:
        if time.monotonic() >= self._dns_expiry_time:
            addresses = self._resolve_addresses()
            urls = [self.url.copy_with(host=each) for each in addresses] if len(addresses) > 1 else [self.url]
            self._replicas = {url: self._replicas.get(url) or self._create_replica(url) for url in urls}
            self._dns_expiry_time = time.monotonic() + DNS_CACHE_SECONDS
        return list(self._replicas.values())

    def _create_replica(self, url: httpx.URL) -> Replica:
        name = str(url) if url == self.url else f"{self.url} ({url.host})"
        # Clients that start together must not all begin with the same replica.
        return Replica(name, str(url).rstrip("/"), self.http, last_used=-random.SystemRandom().random())

    def _resolve_addresses(self) -> set[str]:
        if not self._is_direct or self.url.scheme != "http" or is_loopback(self.url.host):
            return set()
        try:
            records = socket.getaddrinfo(self.url.host, None, socket.AF_INET, socket.SOCK_STREAM)
        except (OSError, UnicodeError):  # fmt: skip  # the request reports the error
            return set()
        return {str(address[0]) for *_, address in records}


def _is_proxied(url: httpx.URL) -> bool:
    proxies = urllib.request.getproxies()
    return ("http" in proxies or "all" in proxies) and not urllib.request.proxy_bypass(url.netloc.decode())


class LoadBalancer:
    def __init__(self, urls: str | Sequence[str], token: str | None, timeout: float) -> None:
        entries = [each.strip() for each in (urls.split(",") if isinstance(urls, str) else urls)]
        self._endpoints = [
            _Endpoint(url, token, timeout) for url in [each for each in entries if each] or [""]
        ]
        self.name = ",".join(str(endpoint.url) for endpoint in self._endpoints)
        self._lock = threading.Lock()

    def list_replicas(self) -> list[Replica]:
        with self._lock:
            return [replica for endpoint in self._endpoints for replica in endpoint.list_replicas()]

    @contextmanager
    def acquire_replica(self, candidates: Sequence[Replica]) -> Iterator[Replica]:
        """Yield the candidate with the fewest requests in flight. Those in a cooldown come last."""
        with self._lock:
            now = time.monotonic()
            replica = min(
                candidates, key=lambda each: (each.cooldown_end_time > now, each.in_flight, each.last_used)
            )
            replica.in_flight, replica.last_used = replica.in_flight + 1, now
        try:
            yield replica
        finally:
            with self._lock:
                replica.in_flight -= 1

    def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.http.close()
