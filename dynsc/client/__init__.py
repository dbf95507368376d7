"""The reward server client. It imports no torch."""

from dynsc.client.retry import ServerUnavailableError
from dynsc.client.reward_client import RewardClient

__all__ = ["RewardClient", "ServerUnavailableError"]
