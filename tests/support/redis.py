"""A real redis-server, on a free loopback port."""

import shutil
import subprocess
import tempfile
from urllib.parse import quote

import redis

from tests.support.waiting import find_free_port, require_program, wait_until


class RedisServer:
    """`with RedisServer() as server:` gives `server.url`. It stores nothing, so it restarts empty."""

    def __init__(self, password=None):
        self._program, self._password = require_program("redis-server"), password
        self.port = find_free_port()
        login = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis://{login}127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2, decode_responses=True)

    def __enter__(self):
        self.directory = tempfile.mkdtemp(prefix="dynsc-redis-")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        shutil.rmtree(self.directory)

    def start(self):
        command = [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command += ["--requirepass", self._password] if self._password else []
        self.process = subprocess.Popen(command, cwd=self.directory, stdout=subprocess.DEVNULL)
        wait_until(self._is_responding)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_responding(self):
        assert self.process.poll() is None, "redis-server stopped"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
