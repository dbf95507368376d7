"""The product's programs as real processes, forked from a server that has already imported the libraries."""

import functools
import multiprocessing
import os
import pkgutil
import resource
import runpy
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.waiting import TIMEOUT_SECONDS, wait_until

DIE_AT_FILE_LIMIT = "TEST_DIE_AT_FILE_LIMIT"
"""With this variable, `limit_files` kills a program during a write, with no cleanup, as SIGKILL would."""

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    [
        "dynsc_trainer.runner",
        "dynsc_reward_server.app",
        "dynsc_console.cli",
        "dynsc_console.launcher",
        "dynsc_rollout_workers.worker",
        "dynsc.generators.families.wan",
        "pytest",
        "redis",
    ]
)


@dataclass(frozen=True)
class Breakpoint:
    """Blocks the process that completes call `call_number` of `function`, among those sharing `directory`."""

    directory: Path
    function: str
    call_number: int

    def install(self):
        owner_name, _, name = self.function.rpartition(".")
        owner = pkgutil.resolve_name(owner_name)
        original = getattr(owner, name)

        @functools.wraps(original)
        def call_and_block(*arguments, **keywords):
            result = original(*arguments, **keywords)
            with (self.directory / "calls").open("ab", buffering=0) as calls:
                calls.write(b".")
                number = calls.tell()
            if number == self.call_number:
                (self.directory / f"blocked-{os.getpid()}").touch()
                wait_until((self.directory / "released").exists)
            return result

        setattr(owner, name, call_and_block)

    def wait_until_hit(self, programs):
        """Return the program that is blocked at this breakpoint."""

        def find_blocked_programs():
            for program in programs:
                assert program.process.is_alive(), program.output
            return [each for each in programs if (self.directory / f"blocked-{each.process.pid}").exists()]

        return wait_until(find_blocked_programs)[0]

    def release(self):
        (self.directory / "released").touch()


class Program:
    """`python -m module arguments...`, whose output of every start is kept in `log`."""

    def __init__(self, log, module, *arguments, environment=None, trap=None):
        self._log, self._run_arguments = (
            log,
            (log, module, list(map(str, arguments)), environment or {}, trap),
        )
        log.touch()
        self.start()

    def start(self):
        self.process = FORKSERVER.Process(target=_run_module, args=self._run_arguments)
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()

    def limit_files(self, size):
        """A write past `size` fails part of the way through, as on a full disk."""
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size, size))

    def wait(self):
        """Return the exit status."""
        self.process.join(TIMEOUT_SECONDS)
        return self.process.exitcode

    @property
    def output(self):
        return self._log.read_text()


def _run_module(log, module, arguments, environment, trap):
    import torch  # noqa: PLC0415

    torch.set_num_threads(1)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for name in ("DYNSC_TOKEN", "DYNSC_REDIS", "DYNSC_REDIS_PASSWORD", "DYNSC_SERVER"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    if os.environ.get(DIE_AT_FILE_LIMIT):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if trap:
        trap.install()
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
