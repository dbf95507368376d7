"""The reward server's client. It imports no torch."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

import httpx

from dynsc.client.load_balancer import LoadBalancer, Replica
from dynsc.client.retry import FAULT_HEADER, Request, RetryPolicy, ServerUnavailableError
from dynsc.client.upload import open_upload
from dynsc.errors import DynscError, VideoError
from dynsc.results import Score
from dynsc.rewards.weights import TermError, Terms, format_weights
from dynsc.utils.services import TOKEN_VARIABLE
from dynsc.video.arrays import Frames
from dynsc.video.clip import Video
from dynsc.video.sources import VideoLike, check_prompt_count, get_video_name, open_video, split_batch

TERMS_HEADER = "Dynsc-Terms"
"""The fingerprint of the models and functions behind a server's terms."""

logger = logging.getLogger(__name__)


class ServerDescription(NamedTuple):
    fingerprint: str
    """Of the preset."""
    terms: str
    """A fingerprint of the terms, with their weights and code."""
    calibrated: bool
    term_names: tuple[str, ...]


def _request_preset(replica: Replica, **options: Any) -> httpx.Response:
    return replica.http.get(f"{replica.url}/v1/preset", **options)


class RewardClient:
    def __init__(
        self,
        url: str | Sequence[str],
        token: str | None = None,
        *,
        timeout: float = 600,
        attempts: int = 5,
        patience: float | None = None,
        concurrency: int = 2,
    ) -> None:
        """Create a client. It connects on the first request.

        Args:
            url: One server, or replicas in a list or separated by commas.
            token: The bearer token. Defaults to DYNSC_TOKEN.
            timeout: Seconds to wait for one response.
            attempts: Attempts after a lost connection or a busy server, before a video's status is `failed`.
            patience: Replaces `attempts`: seconds to wait for an unreachable server, and `timeout` more for a
                busy one, before raising `ServerUnavailableError`. A training loop should set it, so that
                `failed` always means an unscorable video.
            concurrency: Requests in flight per replica, in each call of `score`.
        """
        self._replicas = LoadBalancer(url, token or os.environ.get(TOKEN_VARIABLE), timeout)
        self.url = self._replicas.name
        self._create_retry_policy = partial(
            RetryPolicy, self._replicas, attempts, patience, timeout, self._log_outage
        )
        self._outage_timeout, self._concurrency = patience, concurrency
        self._outage_lock, self._is_outage_logged = threading.Lock(), False
        self._first_fingerprints: dict[str, tuple[str, str]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._replicas.close()

    def preset(self) -> str:
        """Return the servers' preset fingerprint. Raises `DynscError` if none responds, or if they differ."""
        return self.describe_server().fingerprint

    def wait_until_ready(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Block until a server responds, or `should_stop` returns True. Raises as `preset` does."""
        try:
            self._request_description(should_stop)
        except ServerUnavailableError:
            if not should_stop():
                raise

    def describe_server(self) -> ServerDescription:
        """Return the servers' preset and terms. Raises as `preset` does."""
        return self._request_description(lambda: False)

    def _request_description(self, should_stop: Callable[[], bool]) -> ServerDescription:
        try:
            first, response = self._send_request(_request_preset, should_stop)
            body = response.json()
            preset = str(body["preset"])
        except ServerUnavailableError as error:
            raise ServerUnavailableError(f"no reward server responds at {self.url}: {error}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DynscError(
                f"no reward server responds at {self.url}: the response is from another service"
            ) from error
        self._require_same_fingerprint("preset", preset, first)
        for replica in set(self._replicas.list_replicas()) - {first}:
            # A replica that is down now is checked with each of its later scores.
            with suppress(httpx.TransportError, ValueError, KeyError, TypeError):
                self._require_same_fingerprint(
                    "preset", _request_preset(replica, timeout=5).json()["preset"], replica
                )
        terms_fingerprint, term_names = response.headers.get(TERMS_HEADER, ""), tuple(body.get("terms", ()))
        return ServerDescription(preset, terms_fingerprint, body.get("calibrated", False), term_names)

    def score(
        self,
        videos: Frames | Iterable[VideoLike],
        fps: float | None = None,
        *,
        embeddings: bool = False,
        paths: bool = False,
        prompts: Sequence[str | None] | None = None,
        terms: Terms | None = None,
    ) -> list[Score]:
        """Return one score per video, in order. `prompts` has one per video; see `Scorer.score` for the rest.

        An error in one video gives it the status `failed` and no reward. An invalid argument (such as a
        missing `fps`), a rejected token, unknown terms and mismatched replicas raise `DynscError`.
        """
        videos = split_batch(videos)
        check_prompt_count(prompts, len(videos))
        query: dict[str, Any] = {"embeddings": embeddings, "paths": paths}
        if terms is not None:
            query["terms"] = format_weights(terms)
        pool = ThreadPoolExecutor(self._concurrency * len(self._replicas.list_replicas()))
        try:
            video_prompts = [None] * len(videos) if prompts is None else prompts
            return list(pool.map(partial(self._score_video, fps, query), videos, video_prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _score_video(
        self, fps: float | None, query: dict[str, Any], video: VideoLike, prompt: str | None
    ) -> Score:
        name = get_video_name(video)
        try:
            source = open_video(video, fps)
            query = query | ({"fps": source.fps} if isinstance(source, Video) else {})
            query |= {} if prompt is None else {"prompt": prompt}
            with open_upload(source) as (size, iterate_chunks):

                def post_video(replica: Replica) -> httpx.Response:
                    url, headers = f"{replica.url}/v1/score?{urlencode(query)}", {"Content-Length": str(size)}
                    return replica.http.post(url, content=iterate_chunks(), headers=headers)

                score = self._parse_score(*self._send_request(post_video), "terms" in query)
        except VideoError as error:
            return Score.from_error(name, str(error))
        except httpx.InvalidURL as error:
            raise DynscError(f"the prompt of {name} is too long to send") from error
        except ServerUnavailableError as error:
            if self._outage_timeout is not None:
                raise
            return Score.from_error(name, str(error))
        return score.model_copy(update={"video": name})

    def _parse_score(self, replica: Replica, response: httpx.Response, with_terms: bool) -> Score:
        try:
            score = Score.model_validate_json(response.content)
        except ValueError as error:
            cause = f"{replica.name} returned HTTP {response.status_code} without a score"
            raise ServerUnavailableError(cause) from error
        if response.headers.get(FAULT_HEADER) == "terms":
            raise TermError(f"{replica.name}: {score.error}")
        if response.headers.get(FAULT_HEADER) == "device":
            raise ServerUnavailableError(f"{replica.name}: {score.error}")
        self._require_same_fingerprint("preset", str(score.preset), replica)
        if with_terms and score.status != "failed":
            self._require_same_fingerprint("terms", response.headers.get(TERMS_HEADER, ""), replica)
        return score

    def _require_same_fingerprint(self, kind: str, value: str, replica: Replica) -> None:
        first, name = self._first_fingerprints.setdefault(kind, (value, replica.name))
        if value != first:
            raise DynscError(
                f"{replica.name} has the {kind} {value}, but {name} had {first}; "
                "their scores are not comparable"
            )

    def _send_request(
        self, request: Request, should_stop: Callable[[], bool] = lambda: False
    ) -> tuple[Replica, httpx.Response]:
        replica, response = self._create_retry_policy(should_stop).send_request(request)
        self._is_outage_logged = False
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise DynscError(f"{replica.name} refused the token; set {TOKEN_VARIABLE} to the server's")
        return replica, response

    def _log_outage(self) -> None:
        """Log once per outage, however many requests are waiting."""
        with self._outage_lock:
            if self._outage_timeout is not None and not self._is_outage_logged:
                self._is_outage_logged = True
                logger.info("Waiting up to %g s for the reward server at %s.", self._outage_timeout, self.url)
