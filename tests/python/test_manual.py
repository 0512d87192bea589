"""The manual is true: its examples run as written, its commands and links exist, and it has every
public name.

A page with Python or C blocks needs a function under `@runs`, which takes the blocks in order and
supplies what they assume. Blocks that the manual gives to different processes run on threads,
except in the tutorial, whose processes are real and are killed.
"""

import asyncio
import contextlib
import inspect
import math
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import manual
import weightcast
from manual import PAGES, ROOT
from offline import run_offline
from support import PATIENCE, Child, assert_same, policy, until
from tiny_transformers import published, tiny, with_lora

PACKAGES = Path(weightcast._native.__file__).absolute().parents[1]
BUILD = PACKAGES.parent
RUNNERS = {}


def runs(page, *, heavy=False, offline=False):
    """An offline page listens on every interface, so it runs in a network namespace."""

    def register(function):
        RUNNERS[page] = function, heavy, offline
        return function

    return register


class Enough(Exception):
    """Ends an example that would loop for ever."""


def once(function):
    """Calls it the first time, and raises `Enough` from then on."""
    unused = [function]

    def call(*arguments):
        if not unused:
            raise Enough
        return unused.pop()(*arguments)

    return call


@torch.no_grad()
def train(model, batch=1):
    for parameter in model.parameters():
        parameter.add_(batch)


def built(file):
    if not (BUILD / file).exists():
        pytest.skip(f"the package is not from a build that has {file}")
    return BUILD / file


def run_c(source):
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "example")
        compiler = [os.environ.get("CC", "cc"), "-std=c11", "-Wall", "-Wextra", "-Werror"]
        library = [built("libweightcast.so"), f"-Wl,-rpath,{BUILD}"]
        command = [*compiler, f"-I{ROOT / 'include'}", "-xc", "-", "-xnone", *library]
        subprocess.run([*command, "-o", program], input=source, text=True, check=True)
        subprocess.run([program], check=True, timeout=PATIENCE)


@runs("README.md")
def quick_start(learner, actor, pushing, fetching, _with_vllm):
    """test_vllm_real.py runs the last block."""
    learned, acting, has_joined = policy(0), policy(1), threading.Event()

    def data():
        yield 1
        assert has_joined.wait(PATIENCE)
        yield from (2, 3)

    other = actor.start(model=acting, act=lambda _: has_joined.set())
    learner.run(model=learned, data=data(), train=train)
    other.result(PATIENCE)
    assert_same(acting, learned)
    with tempfile.TemporaryDirectory() as folder:
        names = in_remote(pushing, folder).run(weightcast=weightcast, model=learned)
        with names["pub"] as pub:
            pub.publish()
            check_remote_actor(in_remote(fetching, folder), learned)


class Terminal:
    """A shell in which `python` and `weightcast` are those under test."""

    def __init__(self, folder):
        python = folder / "bin" / "python"
        python.parent.mkdir()
        python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        python.chmod(0o755)
        path = f"{python.parent}:{built('weightcast').parent}:{os.environ['PATH']}"
        self._shell = subprocess.Popen(
            ["bash"],
            cwd=folder,
            env=os.environ | {"PATH": path, "PYTHONPATH": str(PACKAGES)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def type(self, command):
        """Waits for the command to end, and returns what it printed."""
        self._shell.stdin.write(f"{command}printf '\\0'\n".encode())
        output = b""
        while not output.endswith(b"\0"):
            assert select.select([self._shell.stdout], [], [], PATIENCE)[0], f"stuck in {command}"
            more = self._shell.stdout.read(4096)
            assert more, "the shell has ended"
            output += more
        return output[:-1].decode()

    def close(self):
        """Ends the shell and whatever it has left running."""
        os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()


def versions_in(output):
    return [int(number) for number in re.findall(r"version +(\d+)", output)]


def shape_of(output):
    """The words without their figures, and how the versions among them compare with each other."""
    words = re.sub(r"(?<!\w)-?[\d.]+( ([num]?s|[kM]?B)\b)?", "N", output).split()
    versions = versions_in(output)
    return words, [sorted(versions).index(version) for version in versions]


@runs("docs/tutorial.md", heavy=True)  # five processes import PyTorch
def tutorial(learner, actor):
    """A command whose output is shown is repeated, as a user would, until it prints the like of
    that with a version which is newer than the last start or kill."""
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.closing(Terminal(folder := Path(name))) as terminal,
    ):
        files = re.findall(r"Save\s+this\s+as\s+`(.+?)`", PAGES["docs/tutorial.md"])
        for file, block in zip(files, (learner, actor), strict=True):
            (folder / file).write_text(block.text)

        def logs():
            return {path.stem: path.read_text() for path in folder.glob("*.log")}

        def is_as_shown(output, shown):
            is_new = max(versions_in(output), default=math.inf) > newest
            return is_new and shape_of(output) == shape_of(shown)

        for command, shown in manual.session("docs/tutorial.md"):
            if shown is None:
                terminal.type(command)
                newest = max(versions_in("".join(logs().values())), default=0)
                continue
            deadline = time.monotonic() + PATIENCE
            while not is_as_shown(output := terminal.type(command), shown):
                assert time.monotonic() < deadline, f"{command}printed\n{output}and not\n{shown}"
                time.sleep(0.05)
        seen = {who: re.findall(r"(\d+): weight (.+)", log) for who, log in logs().items()}

    for lines in seen.values():
        numbers = [int(number) for number, _ in lines]
        assert numbers == sorted(set(numbers))
        assert lines[-1] == seen["learner"][-1]
    # The kill may have come between a publish and the learner's line about it.
    published, acted = dict(seen["learner"]), seen["actor1"] + seen["actor2"]
    assert len({number for number, _ in acted} - published.keys()) <= 1
    assert all(published.get(number, weight) == weight for number, weight in acted)
    assert not os.listdir(os.environ["WEIGHTCAST_DIR"])


@runs("docs/guides/on-policy.md")
def on_policy(learner, actor):
    learned, acting, steps = policy(0), policy(1), []
    other = actor.start(model=acting, act=lambda _, step: steps.append(step))
    learner.run(model=learned, data=[1, 2, 3], train=train, actors=1)
    other.result(PATIENCE)
    assert steps == [0, 1, 2, 3]
    assert_same(acting, learned)


@runs("docs/guides/restarts.md")
def restarts(learner, actor):
    def train_and_follow(model):
        if not acted:
            acted.append(actor.start(model=acting, act=lambda _, is_stale: staleness.add(is_stale)))
        elif True not in staleness:
            until(lambda: False in staleness)
            raise Enough
        train(model)

    acting, expected, acted, staleness = policy(1), policy(0), [], set()
    with pytest.raises(Enough):
        learner.run(model=policy(0), steps=3, train=train_and_follow)
    until(lambda: True in staleness)
    names = learner.run(model=policy(2), steps=3, train=train_and_follow)
    acted[0].result(PATIENCE)
    assert names["first_step"] == 1
    for _ in range(3):
        train(expected)
    assert_same(acting, expected)


@runs("docs/guides/old-versions.md")
def old_versions(league):
    printed = []
    names = league.run(train=train, print=lambda *values: printed.append(values))
    assert printed == [(2, [1])]
    assert torch.equal(names["opponent"].bias + 1, names["model"].bias)


@runs("docs/guides/large-models.md")
def large_models(narrow, partial, streamed):
    model = nn.ModuleDict({"body": nn.Linear(2, 3), "head": nn.Linear(3, 1)})
    given = {"weightcast": weightcast, "torch": torch, "model": model}

    @contextlib.contextmanager
    def followed(block, **more):
        """Runs the block, and gives a subscriber that has had its channel open from the start."""
        with contextlib.ExitStack() as stack:
            readers = []

            def create(name, *arguments, **options):
                publisher = weightcast.Publisher(name, *arguments, **options)
                readers.append(stack.enter_context(weightcast.Subscriber(name)))
                return publisher

            package = types.SimpleNamespace(Publisher=create, TensorInfo=weightcast.TensorInfo)
            block.run(**given | {"weightcast": package}, **more)
            yield readers[0]

    for block in narrow, streamed:
        with followed(block, gather=lambda parameter: parameter) as sub:
            assert (sub.version, sub.tensors["body.bias"]) == (1, ((3,), "bfloat16"))
    with followed(partial, train=train) as sub:
        assert_same(sub.read(model), model)
        assert sub.held.number == 2


@runs("docs/guides/transformers.md", heavy=True)
def transformers_models(learner, adapter, actor):
    mixtral, has_joined = "MixtralForCausalLM", threading.Event()
    learned, acting = tiny(mixtral), tiny(mixtral, seed=1)

    def data():
        yield 1
        assert has_joined.wait(PATIENCE)
        yield 2

    other = actor.start(model=acting, act=lambda _: has_joined.set())
    publisher = learner.run(model=learned, data=data(), train=train)["Publisher"]
    other.result(PATIENCE)
    assert_same(acting, learned)
    with contextlib.ExitStack() as stack:

        def create(name, *arguments, **options):
            made = publisher(name, *arguments, **options)
            stack.enter_context(weightcast.Subscriber(name))  # which keeps the channel
            return made

        adapter.run(Publisher=create, peft_model=with_lora(learned))
        tensors, meta = published("math")
    assert all(".lora_" in key for key in tensors) and list(meta) == ["adapter_config.json"]


@runs("docs/guides/zero-copy.md")
def zero_copy(actor, snapshot):
    learned, acting = (nn.ModuleDict({"fc": nn.Linear(2, 3)}) for _ in range(2))
    with weightcast.Publisher("policy", learned) as pub, weightcast.Subscriber("policy") as sub:
        pub.publish()
        assert torch.equal(snapshot.run(sub=sub, torch=torch)["weight"], learned.fc.weight)
        actor.run(model=acting, act=lambda _: pub.close())
    assert_same(acting, learned)


@runs("docs/guides/vllm.md", heavy=True)
def vllm(offline, server, asynchronous, adapter, trainer, from_channel):
    pytest.skip("test_vllm_real.py runs these, in vLLM's environment")


@runs("docs/guides/trl.md", heavy=True)
def trl(training):
    pytest.skip("test_vllm_real_trl.py runs this, in vLLM's environment")


@runs("docs/guides/agents.md")
def agents(learner, actor, reading, waiting):
    def normaliser(value):
        return types.SimpleNamespace(mean=np.full(2, value), var=np.full(2, value))

    def update(stats):
        stats.mean, stats.var = stats.mean + 1, stats.var + 2

    learned, acting, stats, seen = policy(0), policy(1), normaliser(0.0), []
    other = actor.start(
        weightcast=weightcast,
        policy=acting,
        stats=stats,
        act=lambda _, epsilon: seen.append((stats.mean[0], stats.var[0], epsilon)),
    )
    given = {"critic": nn.Linear(2, 1), "stats": normaliser(1.0), "update": update, "actors": 1}
    learner.run(weightcast=weightcast, policy=learned, schedule=[0.5, 0.25], **given)
    other.result(PATIENCE)
    assert seen == [(2, 3, 0.5), (3, 5, 0.25)]
    assert_same(acting, learned)

    with weightcast.Publisher("tree", [np.ones(2)]) as pub, weightcast.Subscriber("tree") as sub:
        pub.publish()
        assert reading.run(sub=sub, params=[np.zeros(2)])["params"][0].tolist() == [1, 1]
        pub.publish([np.full(2, 5.0)])
        pub.close()
        params = [np.zeros(2)]
        with pytest.raises(weightcast.PublisherLostError):
            asyncio.run(waiting.run()["keep_current"](sub, params))
        assert params[0].tolist() == [5, 5]


@runs("docs/guides/c.md")
def c_program(program):
    run_c(program.text)


@runs("docs/guides/averages.md")
def reducer(running_state, param_server, normaliser, moving_average):
    printed = []
    running_state.run(print=printed.append)
    assert printed.pop() == 15
    param_server.run(print=printed.append)
    assert printed.pop().tolist() == pytest.approx([0.95] * 4)
    normaliser.run(print=lambda *moments: printed.append(moments))
    assert printed.pop() == ([4], [27.5])

    model = nn.Linear(2, 3)
    before = model.bias.detach().clone()
    with contextlib.ExitStack() as stack:
        readers = []

        def train_and_follow(model):
            readers.append(stack.enter_context(weightcast.Subscriber("target")))
            train(model)

        moving_average.run(weightcast=weightcast, model=model, train=train_and_follow)
        assert readers[0].pull(model) == 2
    assert torch.allclose(model.bias, before + 0.005, atol=1e-6)


@runs("docs/guides/pool.md")
def pool(consumer, worker):
    def fill(image, label, samples):
        image[...], label[...] = samples, -samples

    def look(image, label):
        seen.append((image.unique().item(), label.unique().item()))

    seen = []
    image, label = torch.empty(32, 3, 64, 64, dtype=torch.uint8), torch.empty(32, dtype=torch.int64)
    other = consumer.start(steps=10, image=image, label=label, train=look)
    worker.run(data=range(10), fill=fill)
    other.result(PATIENCE)
    assert seen == [(samples, -samples) for samples in range(10)]


def serve_one_move(server, client, row, inputs, reply):
    """The model picks the largest cell, and at the second request it ends the server."""
    cells = np.zeros(row, np.float32)
    cells.flat[42] = 1
    other = server.start(torch=torch, model=once(lambda rows: rows.flatten(1)))
    names = client.run(**{inputs: cells})
    assert names[reply] == 42
    with pytest.raises(weightcast.RejectedError, match="Enough"):
        client.run(**{inputs: cells})
    assert isinstance(other.exception(PATIENCE), Enough)


@runs("docs/guides/batcher.md")
def batcher(server, client, actor):
    serve_one_move(server, client, (19, 19), "board", "move")
    board, moves = np.zeros((19, 19), np.float32), []
    act = weightcast.Label({"board": board}, {"move": ((), "int64")}, batch_size=64)
    with contextlib.suppress(Enough), weightcast.Batcher("moves", {"act": act}) as lost:
        other = actor.start(board=board, play=lambda move: moves.append(move) or board)
        unanswered = lost.next(PATIENCE)
        raise Enough
    with weightcast.Batcher("moves", {"act": act}) as successor:
        successor.next(PATIENCE).reply({"move": np.array([7])})
    other.result(PATIENCE)
    del unanswered
    assert moves == [7]


@runs("docs/guides/migrating/elf.md")
def elf(server, game):
    serve_one_move(server, game, (18, 19, 19), "state", "action")


def sharded_rank(rank, store, learner, reader):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    model, expected, acting = policy(0), policy(0), policy(1)
    readers = []

    def train_and_follow(model, batch):
        readers.append(weightcast.Subscriber("policy", acting))
        train(model, batch), train(expected, batch)

    given = {"weightcast": weightcast, "dist": dist, "model": model}
    learner.run(**given, fully_shard=fully_shard, data=[1, 2], train=train_and_follow)
    assert (readers[0].pull(), readers[0].step) == (2, 1)
    assert_same(acting, expected)
    for subscriber in readers:
        subscriber.close()
    dist.barrier()

    plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    given |= {"model": policy(2), "mesh": init_device_mesh("cpu", (2,)), "plan": plan}
    seen = []
    with weightcast.Publisher("policy", expected, group=dist.group.WORLD) as pub:

        def act(model):
            seen.append(model[3].weight.full_tensor())
            pub.close()

        pub.publish()
        reader.run(**given, parallelize_module=parallel.parallelize_module, act=act)
    yield torch.equal(seen[-1], expected[3].weight)


SHARDED_PROGRAM = """
#include <assert.h>
#include <unistd.h>
#include <sys/wait.h>
#include <weightcast/weightcast.h>

int main(void) {
    static float data[3][4096], whole[6][4096];
    const uint32_t size = 2, rank = fork() == 0;
    const int64_t rows = 3, all_rows = 6, first_row = 3 * rank;
    const uint64_t job_id = 7;
    const wcast_device device = WCAST_HOST;
    wcast_publisher *publisher = NULL;
    uint64_t version = 0;
    data[2][5] = (float)rank + 1;
#define check(status) assert((status) == WCAST_OK)
BLOCK
    wcast_tensor all = {"w", whole, WCAST_FLOAT32, 2, place.whole_shape, NULL, device, 0};
    wcast_subscriber *subscriber;
    check(wcast_subscriber_open("policy", NULL, &subscriber));
    check(wcast_subscriber_pull(subscriber, &all, 1, NULL, NULL));
    assert(version == 1 && whole[2][5] == 1 && whole[5][5] == 2);
    int status = 0;
    assert(rank == 1 || wait(&status) > 0);
    check(wcast_subscriber_close(subscriber));
    check(wcast_publisher_close(publisher));
    return status != 0;
}
"""


@runs("docs/guides/sharded.md", heavy=True)  # two processes import FSDP
def sharded(learner, reader, fragment):
    run_c(SHARDED_PROGRAM.replace("BLOCK", fragment.text))
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", learner, reader
        with Child(sharded_rank, 0, *arguments) as a, Child(sharded_rank, 1, *arguments) as b:
            a.begin(), b.begin()
            assert (a.result(), b.result()) == (True, True)


def relay_host(rank, relay):
    """A folder of its own makes it another host. The port is free in a new network namespace."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", WORLD_SIZE="2", RANK=str(rank))
    os.environ["WEIGHTCAST_DIR"] = tempfile.mkdtemp(dir=os.environ["WEIGHTCAST_DIR"])
    model = policy(rank)
    relay.start()
    if rank == 0:
        end = weightcast.Publisher("policy", model)
        end.publish()
    else:
        end = weightcast.Subscriber("policy", model, timeout=PATIENCE)
        end.pull()
    assert_same(model, policy(0))
    yield end.version


def in_remote(block, folder):
    """The same block with a remote that exists."""
    return block._replace(text=block.text.replace("/shared/run7", folder))


def remote_actor(block):
    os.environ["WEIGHTCAST_DIR"] = tempfile.mkdtemp(dir=os.environ["WEIGHTCAST_DIR"])
    model = policy(1)
    names = block.run(weightcast=weightcast, model=model, act=lambda _: None)
    if "follow" not in block.text:
        with names["sub"] as sub:
            sub.pull()
    yield {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def check_remote_actor(block, learned):
    with Child(remote_actor, block) as actor:
        assert_same({name: torch.tensor(array) for name, array in actor.step().items()}, learned)


@runs("docs/guides/hosts.md")
def hosts(learner, actor):
    with tempfile.TemporaryDirectory() as folder:
        first, second = policy(0), policy(2)
        in_remote(learner, folder).run(model=first, data=[1, 2], train=train)
        in_remote(learner, folder).run(model=second, data=[], train=train)
        check_remote_actor(in_remote(actor, folder), first)


@runs("docs/guides/relays.md", heavy=True, offline=True)
def relays(relay):
    with Child(relay_host, 0, relay) as a, Child(relay_host, 1, relay) as b:
        a.begin(), b.begin()
        assert a.result() == b.result() == 1


@runs("docs/guides/migrating/unilab.md")
def unilab(replacement):
    kind, learned, acting = replacement.run()["SharedWeightSync"], policy(0), policy(1)
    with contextlib.closing(kind.from_state_dict(learned.state_dict())) as sync:
        sync.read_weights_into(acting.state_dict())
    assert_same(acting, learned)


@runs("docs/guides/migrating/crumpets.md", heavy=True)
def crumpets(replacement):
    from crumpets.torch import dataloader

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataloader, "SharedTensorManager", None)
        replacement.run()
        assert dataloader.SharedTensorManager.__module__ == "weightcast.compat.crumpets"


@runs("docs/guides/migrating/thinc.md", heavy=True)
def thinc(owner, worker):
    from thinc.api import SGD, Linear

    def training():
        """One step, once the worker has added its gradients."""
        other.result(PATIENCE)
        return next(rounds, False)

    owned, working = (Linear(1, 2).initialize() for _ in range(2))
    alone, rounds = owned.copy(), iter([True])
    inputs, targets = np.float32([[1, 0], [0, 1]]), np.float32([[3], [-2]])
    other = worker.start(model=working, rank=0, batches=[(inputs, targets)])
    owner.run(model=owned, optimizer=SGD(0.1), training=training)

    guesses, backprop = alone.begin_update(inputs)
    backprop(guesses - targets)
    alone.finish_update(SGD(0.1))
    np.testing.assert_allclose(owned.predict(inputs), alone.predict(inputs), rtol=1e-5)


@runs("docs/guides/migrating/torchrl.md", heavy=True)
def torchrl(learner):
    from test_torchrl import make_env, make_policy, seen, set_all

    def look(policy, batch):
        values.append(seen(batch))
        set_all(policy, 2)

    values = []
    sizes = {"workers": 1, "batch_size": 8, "frames": 16}
    learner.run(**sizes, make_env=make_env, policy=make_policy(), train=look)
    assert values == [[1], [2]]


def run_page(page):
    RUNNERS[page][0](*manual.blocks(page, "python", "c"))


@pytest.mark.parametrize(
    "page", [pytest.param(p, marks=[pytest.mark.heavy] * row[1]) for p, row in RUNNERS.items()]
)
def test_the_examples_run_as_written(page, monkeypatch):
    """Each page has a folder of its own, since they use the same names."""
    with tempfile.TemporaryDirectory(dir=os.environ["WEIGHTCAST_DIR"]) as folder:
        monkeypatch.setenv("WEIGHTCAST_DIR", folder)
        if RUNNERS[page][2]:
            run_offline([sys.executable, __file__, page])
        else:
            run_page(page)


@pytest.mark.parametrize("page", PAGES)
def test_every_example_has_a_way_to_run(page):
    assert manual.languages(page) <= {"python", "c", "sh", "text", ""}
    taken = inspect.signature(RUNNERS[page][0]).parameters if page in RUNNERS else ()
    assert len(manual.blocks(page, "python", "c")) == len(taken)


def uses_of(program):
    """The words after it, wherever a shell block or a code span runs it."""
    found = set()
    for page in PAGES:
        shell = "".join(block.text for block in manual.blocks(page, "sh")).replace("\\\n", " ")
        lines = [part for line in shell.splitlines() for part in line.split("&&")]
        lines += [span for span in manual.spans(page) if span.startswith(f"{program} ")]
        for words in (shlex.split(line, comments=True) for line in lines):
            if program in words and (program == "make" or "make" not in words):
                found.add(tuple(words[words.index(program) + 1 :]))
    assert found
    return sorted(found)


def help_of(*words):
    """The command reads its words in order, so a wrong one fails before it comes to the help."""
    command = [built("weightcast"), *words, "--help", "--help"]  # a bare option takes the first
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert result.returncode == 0, (words, result.stderr)
    return result.stdout


def test_every_command_line_parses():
    for words in uses_of("weightcast"):
        help_of(*words)


def test_the_commands_page_has_every_command_and_option_and_no_other():
    page = PAGES["docs/reference/cli.md"]
    commands = re.findall(r"^  (\w+)", help_of(), re.MULTILINE)
    assert set(commands) == set(re.findall(r"\[`(\w+)[^`]*`\]\(#", page))
    options = set(re.findall(r"--[a-z-]+", help_of() + "".join(map(help_of, commands))))
    assert options == set(re.findall(r"--[a-z][a-z-]+", page))


def test_every_make_target_exists():
    for target in {word for words in uses_of("make") for word in words if "=" not in word}:
        command = ["make", "--dry-run", "--silent", target]
        environment = os.environ | {"MAKEFLAGS": ""}
        assert subprocess.check_output(command, cwd=ROOT, env=environment), target


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for path, anchor in manual.links(page):
        assert path.exists()
        assert not anchor or anchor in manual.anchors(str(path.relative_to(ROOT)))


def test_every_page_header_and_example_is_in_an_index():
    for index, pattern in (
        ("README.md", "docs/*.md"),
        ("README.md", "docs/*/README.md"),
        ("docs/guides/README.md", "docs/guides/*.md"),
        ("docs/guides/README.md", "docs/guides/*/README.md"),
        ("docs/guides/migrating/README.md", "docs/guides/migrating/*.md"),
        ("docs/reference/README.md", "docs/reference/*.md"),
        ("docs/internals/README.md", "docs/internals/*.md"),
        ("docs/examples/README.md", "docs/examples/**/*.py"),
        ("docs/examples/README.md", "docs/examples/**/*.c"),
        ("docs/reference/c.md", "include/weightcast/*.h"),
    ):
        linked = {path for path, _ in manual.links(index)} | {ROOT / index}
        assert set(ROOT.glob(pattern)) <= linked


def test_there_is_one_glossary_and_it_has_at_most_25_terms():
    (page,) = (page for page in PAGES if "glossary" in manual.anchors(page))
    assert page == "docs/concepts.md"
    rows = re.findall(r"^\| (.+?) \|", PAGES[page].partition("## Glossary")[2], re.MULTILINE)
    terms = [term for row in rows[1:] for term in row.split(",")]
    assert 0 < len(terms) <= 25


# Users never construct these, so the arguments of their constructors are not public.
RETURNED_BY_CALLS = weightcast.Batch, weightcast.BufferSet, weightcast.Snapshot


def names_in(value):
    """The arguments of a function, or a class's own members and their arguments."""
    if inspect.isfunction(value):
        yield from inspect.signature(value).parameters.keys() - {"self", "cls"}
    elif inspect.isclass(value):
        for kind in (kind for kind in value.__mro__ if kind.__module__.startswith("weightcast")):
            for name, member in vars(kind).items():
                if not name.startswith("_"):
                    yield name
                    yield from names_in(getattr(member, "__func__", member))
        if value not in RETURNED_BY_CALLS:
            yield from names_in(value.__init__)


@pytest.mark.parametrize("name", weightcast.__all__)
def test_the_python_reference_has_every_public_name(name):
    def words_of(*pages):
        return set(re.findall(r"\w+", " ".join(s for page in pages for s in manual.spans(page))))

    assert name in words_of("docs/reference/python.md")
    pages = "python", "weights", "snapshots", "groups", "relays", "reducer", "pool", "batcher"
    reference = [f"docs/reference/{page}.md" for page in pages]
    assert set(names_in(getattr(weightcast, name))) <= words_of(*reference)


def test_every_c_name_in_the_manual_is_in_a_header():
    headers = "".join(path.read_text() for path in ROOT.glob("include/weightcast/*.h"))
    pattern = r"\b(?:wcast|WCAST)_\w+"
    assert set(re.findall(pattern, "".join(PAGES.values()))) <= set(re.findall(pattern, headers))


def test_every_internal_c_name_in_the_manual_is_in_the_source():
    files = (path for folder in ("src", "kernels") for path in (ROOT / folder).rglob("*"))
    source = "".join(path.read_text() for path in files if path.suffix in {".c", ".h", ".cu"})
    pattern = r"\b(?:wc|WC)_\w+"
    assert set(re.findall(pattern, "".join(PAGES.values()))) <= set(re.findall(pattern, source))


@pytest.mark.parametrize("page", PAGES)
def test_every_path_in_the_repository_exists(page):
    for span in manual.spans(page):
        if re.fullmatch(r"(bench|docs|include|kernels|src|tests)/[\w./]+", span):
            assert (ROOT / span).exists()


if __name__ == "__main__":
    run_page(sys.argv[1])
