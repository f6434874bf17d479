"""Sampling stops for a client that has gone."""

import http.client
import json
import re
import threading
import time

import pytest

from envhub_trainer.sampling.generation import Generation


def metric(user, name):
    return float(re.search(rf"^envhub_{name} (\S+)", user.http.get(f"{user.url}/metrics").text, re.M)[1])


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def send(user, **request):
    link = http.client.HTTPConnection(user.url.removeprefix("http://"))
    body = {"model": user.name, "messages": [{"role": "user", "content": "Go"}], "max_tokens": 1000, **request}
    headers = {"content-type": "application/json", "authorization": f"Bearer {user.key}"}
    link.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    return link


@pytest.mark.parametrize("stream", [False, True])
def test_replies_under_way_and_waiting_are_dropped_and_others_go_on(server, ann, bob, stream, monkeypatch):
    expected, abandoned = ann.chat(seed=1).choices[0].message.content, metric(ann, "abandoned_requests_total")
    stored = server[1].completer.completions._database.query("SELECT count(*) FROM completions")
    sampling, has_ended = threading.Event(), Generation._has_ended

    def endless_if_long(job):
        sampling.set()
        if job.request.max_tokens < 1000:
            return has_ended(job)
        assert len(job.sampled) < 999
        time.sleep(0.01)
        return False

    monkeypatch.setattr(Generation, "_has_ended", endless_if_long)
    links = [send(ann, n=2, stream=stream)]
    sampling.wait()
    links.append(send(bob, stream=stream))  # Another adapter, which waits for its turn.
    wait_until(lambda: metric(ann, "completions_in_flight") == 3)
    for link in reversed(links):
        link.close()
    wait_until(lambda: metric(ann, "completions_in_flight") == 0)
    assert metric(ann, "abandoned_requests_total") == abandoned + 2
    assert server[1].completer.completions._database.query("SELECT count(*) FROM completions") == stored
    assert ann.chat(seed=1).choices[0].message.content == expected
