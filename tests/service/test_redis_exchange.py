"""The Redis exchange, with its workers in threads and tasks that only echo their prompts."""

import shutil
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext, suppress

import pytest

from dynsc import DynscError
from dynsc.config.model import ModelConfig
from dynsc.exchange.messages import EncodePromptsTask, EncodeResult
from dynsc.exchange.redis import connection as connection_module
from dynsc.exchange.redis import exchange as exchange_module
from dynsc.exchange.redis.channel import CONSUMER_GROUP, DiscoveryFile
from dynsc.exchange.redis.exchange import RedisExchange
from dynsc.runs.directory import RunDirectory
from dynsc.runs.status import QueueStatus
from dynsc.utils.device_faults import DeviceFaultError
from dynsc_rollout_workers import consumer as consumer_module
from dynsc_rollout_workers.consumer import TaskConsumer
from dynsc_rollout_workers.metrics import WorkerMetrics
from tests.support.redis import RedisServer
from tests.support.waiting import TIMEOUT_SECONDS, find_free_port, wait_until

PASSWORD = "s3cret/with@signs#"


def create_tasks(*prompts):
    return [EncodePromptsTask(model=ModelConfig(path="any"), prompts=(prompt,)) for prompt in prompts]


def echo_prompts(task):
    return EncodeResult(conditioning=task.prompts)


def get_words(futures):
    return [result.conditioning[0] for result in (future.result(TIMEOUT_SECONDS) for future in futures)]


class BlockingHandler:
    """A handler that blocks until `released` is set."""

    def __init__(self, handler=echo_prompts):
        self.received, self.released, self._handler = [], threading.Event(), handler

    def __call__(self, task):
        self.received.append(task.prompts[0])
        assert self.released.wait(TIMEOUT_SECONDS)
        return self._handler(task)


def raise_error(task):
    raise RuntimeError("out of memory")


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    for module in (exchange_module, consumer_module):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.1)
    for module in (connection_module, consumer_module):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.05)


@pytest.fixture
def redis_server():
    with RedisServer(PASSWORD) as server:
        yield server


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path / "run")


@pytest.fixture
def open_exchange(redis_server, run):
    return lambda directory=run: RedisExchange(redis_server.url, directory)


@pytest.fixture
def start_worker(redis_server, run, caplog):
    workers = []

    def start(handler=echo_prompts, directory=run):
        consumer = TaskConsumer(redis_server.url, directory, WorkerMetrics())

        def consume_tasks():
            with suppress(SystemExit):
                consumer.consume_tasks(lambda: nullcontext(handler))

        workers.append((threading.Thread(target=consume_tasks, daemon=True), directory))
        workers[-1][0].start()
        return workers[-1][0]

    yield start
    for _, directory in workers:
        directory.root.mkdir(exist_ok=True)
        directory.summary.touch()
    wait_until(lambda: not any(thread.is_alive() for thread, _ in workers))
    assert not any("s3cret" in record.getMessage() for record in caplog.get_records("call"))


def claim_and_abandon_task(redis_server, run, name):
    channel = wait_until(DiscoveryFile(run).read_channel)
    wait_until(lambda: redis_server.client.xreadgroup(CONSUMER_GROUP, name, {channel.tasks: ">"}, count=1))
    return channel


def test_results_match_their_submissions(open_exchange, start_worker):
    start_worker(), start_worker()
    with open_exchange() as trainer:
        first, second, empty = (trainer.submit(create_tasks(*text)) for text in ("abcdefgh", "xxé\n", ""))
        assert (get_words(second), get_words(first), get_words(empty)) == (
            list("xxé\n"),
            list("abcdefgh"),
            [],
        )


def test_queue_status_before_and_after_a_worker_joins(open_exchange, start_worker, caplog):
    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks(*"abc"))
        wait_until(lambda: any(line.startswith("Waiting for a worker") for line in caplog.messages))
        assert trainer.get_queue_status() == QueueStatus(workers=0, queued=3, running=0)
        start_worker(blocker := BlockingHandler())
        wait_until(lambda: trainer.get_queue_status() == QueueStatus(workers=1, queued=2, running=1))
        blocker.released.set()
        assert get_words(pending) == list("abc")
        assert trainer.get_queue_status() == QueueStatus(workers=1, queued=0, running=0)


@pytest.mark.slow
def test_dead_workers_task_is_resubmitted_and_slow_workers_is_not(
    open_exchange, start_worker, redis_server, run, monkeypatch
):
    monkeypatch.setenv("DYNSC_WORKER_TIMEOUT", "3")
    with open_exchange() as trainer:
        slow = trainer.submit(create_tasks("slow"))
        start_worker(blocker := BlockingHandler())
        wait_until(lambda: blocker.received)
        orphan = trainer.submit(create_tasks("orphan"))
        channel = claim_and_abandon_task(redis_server, run, "dead")
        received = []
        start_worker(lambda task: received.append(task.prompts[0]) or echo_prompts(task))
        assert get_words(orphan) == ["orphan"]  # so the slow task is older than the timeout too
        blocker.released.set()
        assert get_words(slow) == ["slow"]
        assert (blocker.received, received) == (["slow"], ["orphan"])
        wait_until(lambda: len(redis_server.client.xinfo_consumers(channel.tasks, CONSUMER_GROUP)) == 2)


def test_worker_samples_one_task_ahead_and_replies_while_sampling(open_exchange, start_worker):
    futures, received = {name: Future() for name in "abc"}, []
    futures["c"].set_exception(DynscError("scoring failed"))
    outcomes = iter([futures["c"], EncodeResult(conditioning=("c",))])
    blocker = BlockingHandler(lambda _: next(outcomes))

    def start_task(task):
        received.append(name := task.prompts[0])
        return blocker(task) if name == "c" else futures[name]

    start_worker(start_task)
    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks(*"abc"))
        wait_until(lambda: trainer.get_queue_status() == QueueStatus(workers=1, queued=1, running=2))
        time.sleep(0.3)
        assert received == ["a", "b"]
        futures["a"].set_result(EncodeResult(conditioning=("a",)))
        wait_until(lambda: blocker.received)
        futures["b"].set_result(EncodeResult(conditioning=("b",)))
        assert get_words(pending[:2]) == ["a", "b"]
        blocker.released.set()
        assert get_words(pending) == list("abc") and received == list("abcc")


def test_worker_sends_no_reply_after_exiting(open_exchange, start_worker, caplog):
    scoring = Future()
    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks("a", "b"))
        start_worker(lambda task: scoring if task.prompts == ("a",) else sys.exit()).join()
        scoring.set_exception(RuntimeError("the client is closed"))
        start_worker()
        assert get_words(pending) == ["a", "b"]
        assert trainer.get_queue_status().workers == 1
    assert not any("failed" in line for line in caplog.messages)


def test_exiting_workers_task_is_resubmitted(open_exchange, start_worker, caplog, monkeypatch):
    monkeypatch.setenv("DYNSC_WORKER_TIMEOUT", "10000")
    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks("a"))
        start_worker(lambda _: sys.exit()).join()
        start_worker()
        assert get_words(pending) == ["a"]
    assert not any("failed" in line for line in caplog.messages)


@pytest.mark.slow
def test_repeatedly_failing_task_stops_the_run(open_exchange, start_worker):
    start_worker(raise_error)
    with open_exchange() as trainer, pytest.raises(DynscError, match=r"3 times.*RuntimeError: out of memory"):
        get_words(trainer.submit(create_tasks("a")))


@pytest.mark.slow
def test_task_that_kills_three_workers_stops_the_run(open_exchange, redis_server, run, monkeypatch):
    monkeypatch.setenv("DYNSC_WORKER_TIMEOUT", "2")
    with (
        open_exchange() as trainer,
        pytest.raises(DynscError, match="3 times, last on third: the worker died"),
    ):
        pending = trainer.submit(create_tasks("a"))
        for name in ("first", "second", "third"):
            claim_and_abandon_task(redis_server, run, name)
        get_words(pending)


def test_worker_exits_after_a_cuda_fault_and_its_task_is_repeated(
    open_exchange, start_worker, redis_server, run
):
    def raise_fault(task):
        raise RuntimeError("CUDA error: unspecified launch failure")

    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks("a"))
        with pytest.raises(DeviceFaultError, match="unspecified launch failure"):
            TaskConsumer(redis_server.url, run, WorkerMetrics()).consume_tasks(
                lambda: nullcontext(raise_fault)
            )
        start_worker()
        assert get_words(pending) == ["a"]


@pytest.mark.slow
def test_one_faulty_worker_does_not_stop_the_run(open_exchange, start_worker, caplog):
    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks("a", "b"))
        start_worker(blocker := BlockingHandler())
        wait_until(lambda: blocker.received)
        start_worker(raise_error)
        wait_until(lambda: sum(line.startswith("Repeating") for line in caplog.messages) >= 3)
        blocker.released.set()
        assert get_words(pending) == ["a", "b"]


@pytest.mark.parametrize("late_handler", [echo_prompts, raise_error])
@pytest.mark.slow
def test_late_duplicate_after_an_empty_redis_restart_is_ignored(
    open_exchange, start_worker, redis_server, late_handler
):
    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks(*"abc"))
        start_worker(blocker := BlockingHandler(late_handler))
        wait_until(lambda: blocker.received)
        redis_server.kill()
        during_outage = trainer.submit(create_tasks("d"))
        redis_server.start()
        start_worker()
        assert (get_words(pending), get_words(during_outage)) == (list("abc"), ["d"])
        blocker.released.set()
        assert get_words(trainer.submit(create_tasks(*"efgh"))) == list("efgh")


def test_redis_restarts_from_an_old_snapshot(open_exchange, start_worker, redis_server):
    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks("old"))
        start_worker(blocker := BlockingHandler())
        wait_until(lambda: blocker.received)
        redis_server.client.save()
        blocker.released.set()
        assert get_words(pending) == ["old"]
        blocker.released.clear()
        pending = trainer.submit(create_tasks("new", "newer"))
        wait_until(lambda: "new" in blocker.received)
        redis_server.kill()
        redis_server.start()
        blocker.released.set()
        assert get_words(pending) == ["new", "newer"]


def test_worker_survives_a_trainer_restart_and_its_stale_result_is_ignored(open_exchange, start_worker, run):
    worker = start_worker(blocker := BlockingHandler())
    with open_exchange() as trainer:
        abandoned = trainer.submit(create_tasks("before"))
        wait_until(lambda: blocker.received)
    with pytest.raises(DynscError, match="closed"):
        get_words(abandoned)
    with open_exchange() as trainer:
        pending = trainer.submit(create_tasks("after"))
        blocker.released.set()
        assert get_words(pending) == ["after"]
    run.summary.touch()
    wait_until(lambda: not worker.is_alive())


def test_each_start_of_a_trainer_gets_a_new_handler(open_exchange, redis_server, run):
    handlers = (
        nullcontext(lambda _, word=word: EncodeResult(conditioning=(word,))) for word in ("old", "new")
    )
    consumer = TaskConsumer(redis_server.url, run, WorkerMetrics())
    worker = threading.Thread(target=consumer.consume_tasks, args=(handlers.__next__,), daemon=True)
    worker.start()
    for word in ("old", "new"):
        with open_exchange() as trainer:
            assert get_words(trainer.submit(create_tasks(*"ab"))) == [word, word]
    run.summary.touch()
    worker.join()


@pytest.mark.slow
def test_run_and_its_copy_share_one_redis(open_exchange, start_worker, run, tmp_path):
    copy, copy_prompts = RunDirectory(tmp_path / "copy"), []
    with open_exchange() as original:
        pending = original.submit(create_tasks(*"abc"))
        shutil.copytree(run.root, copy.root)
        start_worker(lambda task: copy_prompts.append(task.prompts[0]) or echo_prompts(task), copy)
        discovery_file = DiscoveryFile(run)
        wait_until(lambda: discovery_file.read_channel() and discovery_file.renewal_count > 2)
        with open_exchange(copy) as other:
            assert get_words(other.submit(create_tasks(*"xyz"))) == list("xyz")
        start_worker()
        assert get_words(pending) == list("abc")
    assert copy_prompts == list("xyz")


def test_redis_retains_no_finished_task_or_closed_run(open_exchange, start_worker, redis_server, run):
    start_worker(), start_worker()
    with open_exchange() as trainer:
        channel = wait_until(DiscoveryFile(run).read_channel)
        for _ in range(20):
            get_words(trainer.submit(create_tasks(*["x" * 10_000] * 20)))
        wait_until(
            lambda: redis_server.client.xlen(channel.tasks) + redis_server.client.xlen(channel.replies) == 0
        )
        assert redis_server.client.xpending(channel.tasks, CONSUMER_GROUP)["pending"] == 0
        wait_until(lambda: sum(map(redis_server.client.memory_usage, redis_server.client.keys())) < 100_000)
    assert redis_server.client.keys() == []
    assert list(run.root.iterdir()) == []


@pytest.mark.slow
def test_dead_trainers_streams_expire_despite_live_workers(
    open_exchange, start_worker, redis_server, monkeypatch
):
    monkeypatch.setattr(exchange_module, "STREAM_TTL_SECONDS", 2)
    start_worker()
    with open_exchange() as trainer:
        get_words(trainer.submit(create_tasks("a")))
        monkeypatch.setattr(RedisExchange, "_renew_streams", raise_error)
        wait_until(lambda: not redis_server.client.keys())
        time.sleep(1)
        assert redis_server.client.keys() == []


def test_waits_for_redis_and_for_workers_are_bounded(open_exchange, redis_server, run, monkeypatch):
    monkeypatch.setattr(exchange_module, "NO_WORKER_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(connection_module, "STARTUP_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(connection_module, "OUTAGE_TIMEOUT_SECONDS", 0.1)
    with open_exchange() as trainer, pytest.raises(DynscError, match="no worker has been alive"):
        get_words(trainer.submit(create_tasks("a")))
    with open_exchange() as trainer, pytest.raises(DynscError, match="no response from Redis"):
        redis_server.kill()
        get_words(trainer.submit(create_tasks("a")))
    with pytest.raises(DynscError, match=f"no response from Redis at redis://127.0.0.1:{redis_server.port} "):
        open_exchange().__enter__()


def test_worker_detects_that_its_trainer_uses_another_redis(open_exchange, redis_server, run, monkeypatch):
    monkeypatch.setattr(consumer_module, "MAX_RENEWALS_WITHOUT_STREAM", 1)
    with open_exchange(), pytest.raises(DynscError, match="uses another Redis"):
        TaskConsumer(f"{redis_server.url}/1", run, WorkerMetrics()).consume_tasks(
            lambda: nullcontext(echo_prompts)
        )


def test_password_may_come_from_the_environment(redis_server, run, monkeypatch):
    url_without_password = f"redis://127.0.0.1:{redis_server.port}"
    for url in (url_without_password, f"redis://:wrong@127.0.0.1:{redis_server.port}"):
        with pytest.raises(DynscError, match=f"Redis at {url_without_password} rejected the password"):
            RedisExchange(url, run).__enter__()
    monkeypatch.setenv("DYNSC_REDIS_PASSWORD", PASSWORD)
    with RedisExchange(url_without_password, run):
        wait_until(redis_server.client.keys)


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:{port}",
        "http://:s3cret@127.0.0.1:{port}",
        "redis://:s3cret/x@127.0.0.1:{port}",
        "redis://:s3cret#x@127.0.0.1:{port}",
        "redis://:[s3cret]@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?pasword=s3cret",
    ],
)
def test_malformed_url_is_rejected_without_being_quoted(run, url):
    with pytest.raises(DynscError, match="must look like") as error:
        RedisExchange(url.format(port=find_free_port()), run)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("seconds", ["1m", "0", "nan", "inf"])
def test_invalid_worker_timeout_is_rejected(run, monkeypatch, seconds):
    monkeypatch.setenv("DYNSC_WORKER_TIMEOUT", seconds)
    with pytest.raises(DynscError, match="DYNSC_WORKER_TIMEOUT must be a number"):
        RedisExchange(f"redis://127.0.0.1:{find_free_port()}", run)
