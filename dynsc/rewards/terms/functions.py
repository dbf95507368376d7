"""Custom reward functions. They are named when the scorer is created, never by a request."""

import hashlib
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module, util
from pathlib import Path
from types import ModuleType

from dynsc.errors import DynscError, get_first_line
from dynsc.rewards.registry import Function, RewardContext, Term, TermInput


def create_terms(context: RewardContext) -> list[Term]:
    # All functions run on one thread, so the models that they hold or share need no locks.
    executor, load_module = ThreadPoolExecutor(1, "dynsc-function"), cache(_load_module)

    def create_term(name: str, source: str | Function) -> Term:
        function, identity = source, name
        if isinstance(source, str):
            location, _, attribute = source.rpartition(":")
            if not location:
                raise DynscError(
                    f"the term '{name}' must be given as FILE.py:FUNCTION or MODULE:FUNCTION, got '{source}'"
                )
            try:
                module = load_module(location)
                function = getattr(module, attribute)
                identity = attribute + hashlib.sha256(Path(inspect.getfile(module)).read_bytes()).hexdigest()
            except Exception as error:  # importing the user's code may raise anything
                raise DynscError(
                    f"can't load the term '{name}' from {source}: {get_first_line(error)}"
                ) from error
        if not callable(function):
            raise DynscError(f"the term '{name}' is not a function: its type is {type(function).__name__}")

        def compute_reward(sample: TermInput) -> float:
            return executor.submit(function, sample.video, sample.prompt).result()

        return Term(name, compute_reward, identity=identity)

    return [create_term(name, source) for name, source in context.functions.items()]


def _load_module(location: str) -> ModuleType:
    """`location` is a module name or the path of a `.py` file."""
    if not location.endswith(".py"):
        return import_module(location)
    spec = util.spec_from_file_location(f"dynsc_term_{Path(location).stem}", Path(location).expanduser())
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
