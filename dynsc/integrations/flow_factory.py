"""A reward model for Flow-Factory. It sends the token in a header, since Flow-Factory logs the URL."""

from importlib import import_module
from typing import Any

from dynsc.integrations.remote import get_auth_headers, require_fps
from dynsc.rewards.weights import format_weights


def create_reward_model(config: Any, accelerator: Any) -> Any:
    """`config` has the keys of Flow-Factory's remote model, with `fps` and optionally `terms`."""
    query: dict[str, float | str] = {"fps": require_fps(getattr(config, "fps", None))}
    if terms := getattr(config, "terms", None):
        query["terms"] = format_weights(terms)

    class DynSCRewardModel(import_module("flow_factory.rewards.my_reward_remote").RemotePointwiseRewardModel):  # type: ignore[misc]
        required_fields = ("prompt", "video")

    model = DynSCRewardModel(config, accelerator)
    model.client._session.headers.update(get_auth_headers())
    model.client._session.params = query
    return model
