"""Times a remote against what trainers do by hand through the same storage.

A time runs from the moment the learner has new weights until an actor on another host has them in
its own tensors. The contenders take turns in the same two processes, and the actor checks every
byte.

`s3` sends real AdamW steps of SmolLM2 through SeaweedFS, over links of 1 Gbit/s. Its rivals are an
XOR against the version before with zstd -1, on as many threads as weightcast uses, and a whole
safetensors file. It also times hosts that join. `folder` sends the policy through a local folder,
against safetensors.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import pickle
import random
import statistics
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import zstandard

import hosts
import weightcast
from learners import LanguageModel, Policy
from remote_hosts import cluster_with_s3

LINK, LINK_BYTES_PER_SECOND = "1gbit", 125e6
WARM_UP = 3  # rounds, in which pages are first touched
JOINS = 0, 11, 22  # steps, of which there are 24 from one keyframe to the next
CHUNK_BYTES = 1 << 20
S3_PAUSE = 0.005  # seconds between the rivals' polls, which is less than weightcast's there
FOLDER_PAUSE = 0.0005  # the same as weightcast's


def bytes_of(tensor):
    return tensor.view(-1).view(torch.uint8).numpy()


def checksum(weights):
    return [zlib.crc32(bytes_of(weights[name])) for name in sorted(weights)]


def copy_into(weights, loaded):
    for name, tensor in weights.items():
        tensor.copy_(loaded[name])


class Contender:
    def __init__(self, place):
        self.place = place

    def open_learner(self, weights, stack):
        pass

    def open_actor(self, weights, stack):
        pass

    def after_turn(self):
        pass


class Weightcast(Contender):
    label = "weightcast"

    def open_learner(self, weights, stack):
        self.pub = stack.enter_context(weightcast.Publisher("model", weights, remote=self.place))
        self.pub.publish()

    def open_actor(self, weights, stack):
        self.sub = stack.enter_context(weightcast.Subscriber("model", weights, remote=self.place))
        self.sub.pull()

    def send(self, weights, turn):
        self.pub.publish()

    def receive(self, weights, turn):
        self.sub.wait()
        self.sub.pull()


class FileInFolder(Contender):
    label = "safetensors"

    def send(self, weights, turn):
        safetensors.torch.save_file(weights, Path(self.place, "next"))
        Path(self.place, "next").rename(Path(self.place, str(turn)))

    def receive(self, weights, turn):
        while not os.path.exists(path := f"{self.place}/{turn}"):
            time.sleep(FOLDER_PAUSE)
        copy_into(weights, safetensors.torch.load_file(path))


class ThroughS3(Contender):
    """Uses boto3 with its parallel transfers, and with no checksums of its own."""

    def open_learner(self, weights, stack):
        import boto3
        from botocore.config import Config

        config = Config(
            s3={"payload_signing_enabled": False},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self.client = boto3.client("s3", region_name="us-east-1", config=config)

    open_actor = open_learner

    def put(self, data, turn):
        self.client.upload_fileobj(io.BytesIO(data), self.place, f"{self.label}/{turn}")

    def get(self, turn):
        while True:
            try:
                self.client.download_fileobj(
                    self.place, f"{self.label}/{turn}", data := io.BytesIO()
                )
                return data.getvalue()
            except self.client.exceptions.ClientError:
                time.sleep(S3_PAUSE)


class WholeFile(ThroughS3):
    label = "safetensors"

    def send(self, weights, turn):
        self.put(safetensors.torch.save(weights), turn)

    def receive(self, weights, turn):
        copy_into(weights, safetensors.torch.load(self.get(turn)))


class XorZstd(ThroughS3):
    """Works in chunks that stay in the cache, and patches the actor's tensors in place. The copy of
    the version before is brought up to date only after the upload."""

    label = "XOR, zstd -1"

    @staticmethod
    def chunks_of(weights):
        arrays = [bytes_of(weights[name]) for name in sorted(weights)]
        return [a[at : at + CHUNK_BYTES] for a in arrays for at in range(0, len(a), CHUNK_BYTES)]

    def open_actor(self, weights, stack):
        super().open_actor(weights, stack)
        self.chunks, self.own = self.chunks_of(weights), threading.local()
        self.threads = ThreadPoolExecutor(weightcast.threads(), initializer=self.equip)
        stack.enter_context(self.threads)

    def open_learner(self, weights, stack):
        self.open_actor(weights, stack)
        self.before = [chunk.copy() for chunk in self.chunks]

    def equip(self):
        self.own.compress = zstandard.ZstdCompressor(level=1).compress
        self.own.decompress = zstandard.ZstdDecompressor().decompress
        self.own.scratch = np.empty(CHUNK_BYTES, np.uint8)

    def encode(self, chunk, before):
        return self.own.compress(np.bitwise_xor(chunk, before, out=self.own.scratch[: len(chunk)]))

    def decode(self, chunk, code):
        chunk ^= np.frombuffer(self.own.decompress(code), np.uint8)

    def send(self, weights, turn):
        self.put(pickle.dumps(list(self.threads.map(self.encode, self.chunks, self.before))), turn)

    def after_turn(self):
        for before, chunk in zip(self.before, self.chunks, strict=True):
            np.copyto(before, chunk)

    def receive(self, weights, turn):
        list(self.threads.map(self.decode, self.chunks, pickle.loads(self.get(turn))))


def enter(host, environment):
    os.environ.clear()
    os.environ.update(environment)
    host.enter()


def act(host, environment, contenders, pipe):
    """Each contender has its own copy of the weights."""
    first = safetensors.torch.load(pipe.recv_bytes())
    copies = [{name: tensor.clone() for name, tensor in first.items()} for _ in contenders]
    enter(host, environment)
    with contextlib.ExitStack() as stack:
        started = time.monotonic()
        for contender, weights in zip(contenders, copies, strict=True):
            contender.open_actor(weights, stack)
        pipe.send((time.monotonic() - started, checksum(copies[0])))
        for index, turn in iter(pipe.recv, None):
            contenders[index].receive(copies[index], turn)
            pipe.send((time.monotonic(), checksum(copies[index])))


@contextlib.contextmanager
def actor(host, environment, contenders, weights):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=act, args=(host, environment, contenders, theirs))
    process.start()
    theirs.close()
    try:
        pipe.send_bytes(safetensors.torch.save(weights))
        yield pipe
        pipe.send(None)
        process.join()
    finally:
        process.kill()


def checked(pipe, weights):
    seconds, found = pipe.recv()
    if found != checksum(weights):
        raise SystemExit("the actor has wrong bytes")
    return seconds


def race(learner, cluster, environment, make_contenders, turns, joins=()):
    """`turns` says how many each contender takes. A host joins after each number of steps in
    `joins`."""
    weights, contenders = learner.published(), make_contenders()
    times = [[] for _ in contenders]
    enter(cluster[0], environment)
    with contextlib.ExitStack() as stack:
        for contender in contenders:
            contender.open_learner(weights, stack)
        pipe = stack.enter_context(actor(cluster[-1], environment, make_contenders(), weights))
        checked(pipe, weights)
        for turn in range(WARM_UP + max(turns)):
            if turn in joins:
                join(cluster[-2], environment, make_contenders()[:1], weights, turn)
            learner.learn()
            copy_into(weights, learner.weights)
            for index in range(len(contenders))[:: 1 if turn % 2 else -1]:
                if turn >= WARM_UP + turns[index]:
                    continue
                pipe.send((index, turn))
                time.sleep(random.uniform(0.005, 0.01))  # so that no poll is in step with the send
                started = time.monotonic()
                contenders[index].send(weights, turn)
                times[index].append(checked(pipe, weights) - started)
                contenders[index].after_turn()
    medians = [statistics.median(each[WARM_UP:]) for each in times]
    for contender, each, median in zip(contenders, times, medians, strict=True):
        low, _, high = statistics.quantiles(each[WARM_UP:], n=4)
        print(
            f"{contender.label:<14}{median * 1e3:9.2f} ms (quartiles {low * 1e3:.2f} to "
            f"{high * 1e3:.2f}), {median / medians[0]:.2f} times weightcast's time"
        )


def join(host, environment, contenders, weights, steps):
    before = host.received_bytes()
    zeros = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    with actor(host, environment, contenders, zeros) as pipe:
        seconds, received = checked(pipe, weights), host.received_bytes() - before
    print(
        f"after {steps} steps a host joins in {seconds:.2f} s and receives {received / 1e6:.0f} MB,"
        f" which is {received / seconds / LINK_BYTES_PER_SECOND:.2f} of the link's speed"
    )


def through_s3(rounds):
    learner = LanguageModel()  # a download needs the machine's own network
    with cluster_with_s3(2) as (cluster, s3):
        for host in cluster:
            host.limit_rate(LINK)

        def contenders():
            return [Weightcast(s3.remote("bench")), XorZstd(s3.bucket), WholeFile(s3.bucket)]

        turns = rounds, rounds, max(2, rounds // 4)
        race(learner, cluster, s3.environment(), contenders, turns, joins=JOINS)


def through_folder(rounds):
    with hosts.cluster(2, namespaces=False) as cluster, tempfile.TemporaryDirectory() as folder:
        race(
            Policy(),
            cluster,
            dict(os.environ),
            lambda: [Weightcast(folder), FileInFolder(folder)],
            [25 * rounds] * 2,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", choices=["s3", "folder"])
    parser.add_argument("--rounds", type=int, default=20, help="and 25 times as many in a folder")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("it takes at least 2 rounds")
    (through_s3 if options.storage == "s3" else through_folder)(options.rounds)


if __name__ == "__main__":
    main()
