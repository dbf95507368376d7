"""A reward backend for UniRL. It sends the token in a header, since UniRL logs the URL."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import batched
from typing import Any

from dynsc.errors import DynscError
from dynsc.integrations.remote import get_auth_headers

Payload = dict[str, list[Any]]


def create_backend(config: Any, base_device: str) -> Any:
    """`config` is UniRL's `RemoteRewardSpec`."""
    if not config.raise_on_failure:
        raise DynscError(
            "raise_on_failure must be true: UniRL would replace an error with the best reward, 0"
        )
    backend = import_module("unirl.reward.remote").RemoteRewardBackend(config=config, base_device=base_device)
    backend._session.headers.update(get_auth_headers())
    backend._post_score = partial(_post_in_batches, backend._post_score, config.batch_size)
    return backend


def _post_in_batches(post: Callable[[Payload], Payload], batch_size: int, shard: Payload) -> Payload:
    """A whole shard in one request could exceed the server's body limit or the client's timeout."""
    merged: Payload = {"results": [], "errors": []}
    for requests in batched(shard["requests"], batch_size):  # noqa: B911 (Python 3.12 has no `strict`)
        reply = post({"requests": list(requests)})
        for errors in filter(None, reply["errors"]):
            raise DynscError(f"a video can't be scored: {errors}")
        for key, values in merged.items():
            values.extend(reply[key])
    return merged
