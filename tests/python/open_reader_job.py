"""A rank that exits with its `Subscriber(group=)` open, and checks that its threads end in time."""

import atexit
import os
import sys


def count_threads():
    return len(os.listdir("/proc/self/task"))


def main(name):
    def report():
        until(lambda: count_threads() == before)
        sys.stdout.write("no thread is left")

    atexit.register(report)  # before the import, so that it runs after weightcast's handler

    import torch
    import torch.distributed as dist

    import weightcast
    from support import until

    weights, group = {"w": torch.zeros(2)}, dist.ProcessGroup(dist.HashStore(), 0, 1)
    publisher = weightcast.Publisher(name, weights)
    publisher.publish()
    before = count_threads()
    subscriber = weightcast.Subscriber(name, weights, group=group)
    assert subscriber.pull() == 1
    assert count_threads() > before
    return publisher, subscriber


if __name__ == "__main__":
    still_open = main(sys.argv[1])
