import threading
from types import SimpleNamespace

import pytest

import envhub
from envhub.rollout import workers


@pytest.mark.parametrize("beats", [True, False])
def test_a_heartbeat_restarts_the_time_limit(monkeypatch, beats):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(workers, "time", clock)
    pool, waited, served = workers.Workers(1), threading.Event(), threading.Event()

    def wait_in_a_queue():
        with workers.timed():
            clock.now = 9.0
            if beats:
                envhub.heartbeat()
            clock.now = 18.0
            waited.set()
            served.wait(20)

    job = pool.submit(wait_in_a_queue)
    assert waited.wait(20)
    pool._give_up_on_hung(10.0)
    served.set()
    assert isinstance(job.exception(20), workers.Hung) != beats
