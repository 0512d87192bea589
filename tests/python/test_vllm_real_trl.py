"""TRL's trainers update a real vLLM server. One server, in a network namespace, serves every test.

A gap is the mean difference between the server's log-probabilities and the learner's. Most jobs
skip their last sync, so that they also show the gap of a server that is one version behind.
"""

import contextlib
import functools
import importlib
import itertools
import multiprocessing
import os
import re
import signal
import traceback
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing.connection import Connection

import pytest
import torch

import hosts
import vllm_server
from support import Child

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not find_spec("vllm"), reason="`make python-test-vllm` has vLLM"),
]

JOB_PATIENCE = 800  # seconds; a job may wait for a server to start

_meeting_ports = itertools.count(29500)  # the last job's ranks may not have gone yet


@dataclass
class Job:
    """What a function of trl_job.py is given."""

    host: hosts.Host
    rank: int
    ranks: int
    meeting_port: int
    url: str
    model: str
    output: str
    channel: str
    test: Connection

    def restart_server(self):
        """Returns once the test has killed the server and begun to start another."""
        self.test.send(("restart", None))
        self.test.recv()

    def run(self, function, options):
        self.host.enter()
        if self.ranks > 1:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self.meeting_port))
            for prefix in "", "LOCAL_":
                os.environ[f"{prefix}RANK"] = str(self.rank)
                os.environ[f"{prefix}WORLD_SIZE"] = str(self.ranks)
        try:
            result = getattr(importlib.import_module("trl_job"), function)(self, **options)
            self.test.send(("returned", result))
        except BaseException:
            self.test.send(("raised", traceback.format_exc()))


def launcher():
    """Runs each function that it is sent in a fork of itself, and yields that one's pid."""
    os.environ.update(vllm_server.ENVIRONMENT, HF_HUB_OFFLINE="1")
    importlib.import_module("trl_job")
    pid = None
    while True:
        process = multiprocessing.get_context("fork").Process(target=(yield pid))
        process.start()
        pid = process.pid


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("llama")
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(**sizes, tie_word_embeddings=True, initializer_range=0.08)
    LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def cluster():
    """The server's host, and another."""
    with hosts.cluster(2) as found:
        if not found[0].holder:
            pytest.skip("this listens on every interface, and network namespaces are not permitted")
        yield found


@pytest.fixture(scope="module")
def server(cluster, model):
    with vllm_server.Server(cluster[0], model, "--enable-lora", "--max-loras=2") as started:
        yield started


@pytest.fixture(scope="module")
def launch(server):
    with Child(launcher) as child:
        child.step()
        yield child.step


def end(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


@pytest.fixture
def run(cluster, model, server, launch, name, tmp_path):
    """Runs a function of trl_job.py on each rank, and returns their results."""

    def result(connection):
        while True:
            assert connection.poll(JOB_PATIENCE), "a rank is stuck"
            event, value = connection.recv()
            assert event != "raised", value
            if event == "returned":
                return value
            server.kill()
            server.start()
            connection.send(None)

    def run(function, ranks=1, host=cluster[0], **options):
        with contextlib.ExitStack() as stack:
            connections, port, output = [], next(_meeting_ports), str(tmp_path)
            for rank in range(ranks):
                ours, theirs = multiprocessing.Pipe()
                connections.append(stack.enter_context(ours))
                with theirs:
                    job = Job(host, rank, ranks, port, server.url, model, output, name, theirs)
                    stack.callback(end, launch(functools.partial(job.run, function, options)))
            return list(map(result, connections))

    return run


def assert_follows(gaps, steps):
    *synced, skipped = gaps
    assert len(gaps) == steps and max(synced) < 0.1 and skipped > 0.2, gaps


@pytest.mark.parametrize("mode", ["full", "merged", "adapter"])
@pytest.mark.parametrize("parallelism", ["one-rank", "DDP", "FSDP2"])
def test_grpo_generates_with_the_weights_of_each_step(run, parallelism, mode):
    ranks = 1 if parallelism == "one-rank" else 2
    for gaps, names in run("train", ranks, mode=mode, fsdp=parallelism == "FSDP2"):
        assert_follows(gaps, steps=4)
        assert {"lora_" in name for name in names} == {mode == "adapter"}


def test_an_adapter_that_changes_the_base_weights_is_merged(run):
    assert_follows(*run("train_with_pissa"), steps=4)


def test_an_adapter_beside_a_trainable_base_tensor_is_merged(run):
    ((gap, is_adapter),) = run("train_a_base_tensor_too")
    assert gap < 0.1 and not is_adapter


def test_trainings_in_turn_send_adapters_only_while_the_server_has_its_base_weights(run):
    gaps, are_adapters = zip(*run("train_in_turn")[0], strict=True)
    assert max(gaps) < 0.1 and are_adapters == (True, True, False, False), gaps


def test_a_second_training_at_once_is_refused_and_leaves_the_first_alone(run):
    assert run("train_at_once")[0] < 0.1


def test_the_manual(run):
    (gaps,) = run("train_as_in_the_manual")
    assert len(gaps) == 2 and max(gaps) < 0.1


def test_rloo_generates_with_the_weights_of_each_step(run):
    assert_follows(*run("train_by_rloo"), steps=4)


@pytest.mark.parametrize(("mode", "fsdp"), [("merged", False), ("full", True)])
def test_a_resumed_training_generates_with_the_checkpoints_weights(run, mode, fsdp):
    assert_follows(run("resume", 2, mode=mode, fsdp=fsdp)[0], steps=3)


@pytest.mark.parametrize("fsdp", [False, True])
def test_evaluations_have_the_current_weights_in_and_outside_a_training(run, fsdp):
    gaps = run("evaluate", 1 + fsdp, fsdp=fsdp)[0]
    assert len(gaps) == 5 and max(gaps) < 0.1, gaps


def test_the_end_publishes_the_final_weights_and_finishes_the_channel(run):
    assert run("finish") == [("finished", 2)]


def test_a_server_on_another_host_is_killed_between_generations_and_in_one(run, cluster, remote):
    assert_follows(*run("lose_the_server", host=cluster[1], remote=remote), steps=5)


def test_a_request_is_repeated_if_the_server_lost_its_weights_but_not_for_ever(run):
    run("lose_the_weights")


def test_every_rank_raises_what_only_the_main_process_meets(run):
    for absent, bad_name, too_long in run("fail_on_the_main_process", 2):
        assert "can't be reached" in absent and "no/name" in bad_name and "400" in too_long


def test_after_an_error_on_another_rank_the_learner_counts_as_lost(run):
    assert run("fail_on_the_last_rank", 2) == [
        ("RuntimeError", "lost"),
        ("ZeroDivisionError", None),
    ]


def test_what_cannot_work_is_refused(run):
    run("refuse")


def test_a_release_with_other_private_names_is_refused(run):
    run("refuse_other_releases")


def test_nothing_of_trls_is_patched(run):
    run("leave_trl_alone")


def test_the_example_raises_smollm2s_reward(run, cluster):
    folder = vllm_server.download("HuggingFaceTB/SmolLM2-135M-Instruct")
    with vllm_server.Server(cluster[1], folder, "--dtype=float32") as server:
        (output,) = run("run_the_example", host=cluster[1], url=server.url)
    lines = re.findall(r"step \d: reward ([\d.]+), gap ([\d.]+)", output)
    rewards, gaps = zip(*(map(float, line) for line in lines), strict=True)
    assert rewards[-1] > rewards[0] + 0.2 and max(gaps) < 0.1, lines
