"""Engines whose ranks' replies vLLM does not collect. They listen on every interface, so
test_vllm_real.py runs each of these jobs in a network namespace."""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import weightcast
from support import PATIENCE
from test_vllm_real import (
    PROMPT,
    SMALL_CACHE,
    assert_no_answer_spans_versions,
    distance,
    llama,
    stamp,
    stamping,
)
from vllm_engines import START_PATIENCE, Offline, Server, options
from weightcast.compat.vllm import Updater


def torchrun(folder):
    """Each of two processes has an `LLM` and an updater, under a learner that never pauses."""
    engine = Offline(
        folder, options(2, None) | {"distributed_executor_backend": "external_launcher"}
    )
    with contextlib.ExitStack() as stack:
        if os.environ["RANK"] == "0":
            stack.enter_context(stamping("policy"))
        updater = stack.enter_context(Updater(engine.target, "policy", min_interval=0.01))
        versions = []
        while len(set(versions)) < 20:
            versions.append(updater.update())
            assert engine.probe("values") == [[stamp(versions[-1])]]
        both = [None, None]
        torch.distributed.all_gather_object(both, versions)
        assert both[0] == both[1] and versions[-1] > 40  # so there were others to choose


def assert_all_answer_as(engine, seed):
    with ThreadPoolExecutor() as threads:  # at once, so that both replicas get some
        answers = list(threads.map(engine.ask, [PROMPT] * 8))
    assert all(distance(logprobs, seed) < 0.1 for logprobs, _ in answers)


def replicas(folder):
    """A server with two data-parallel replicas, of which only the first one's replies arrive.

    The updater's first call has to wait for the server to start."""
    parallel = {"data_parallel_size": 2, "api_server_count": 1, **SMALL_CACHE}
    with (
        contextlib.closing(Server(folder, options(1, None) | parallel, waits=False)) as engine,
        weightcast.Publisher("policy", llama(0)) as publisher,
        Updater(engine.target, "policy") as updater,
    ):
        assert publisher.publish() == updater.update(timeout=START_PATIENCE)
        engine.probe("fail_next_load", "1")
        with pytest.raises(weightcast.Error, match="must not run: MemoryError"):
            updater.update(at_least=publisher.publish(llama(1)))
        assert (engine.version(), engine.call("GET", "/is_paused")["is_paused"]) == ("1", True)
        assert updater.update() == 2
        publisher.wait_for_readers(2, PATIENCE)
        assert_all_answer_as(engine, 1)
        assert_no_answer_spans_versions(engine, publisher.publish, updater, clients=8)
        assert publisher.publish(llama(2)) == updater.update()
        updater.close()
        engine.probe("reset_replica", "1")  # the first replica still has the newest version
        with Updater(engine.target, "policy") as successor:
            assert successor.update() == publisher.version
        assert_all_answer_as(engine, 2)


if __name__ == "__main__":
    {"torchrun": torchrun, "replicas": replicas}[sys.argv[1]](Path(sys.argv[2]))
    print(sys.argv[1], "passed")
