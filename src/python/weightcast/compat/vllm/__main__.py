"""Keeps a vLLM server on the versions of a channel, until the learner has finished."""

from __future__ import annotations

import argparse
import logging
import signal
import sys
import threading

from weightcast import ClosedError, Error

from ._updater import Updater


def _parser() -> argparse.ArgumentParser:
    """An option that is not given is left out, so that the defaults are the updater's own."""
    parser = argparse.ArgumentParser(
        "python -m weightcast.compat.vllm", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("engine", metavar="URL", help="the server, such as http://127.0.0.1:8000")
    add("name", metavar="NAME", help="the channel, as the server's hosts know it")
    add("--remote", help="where a learner on another host stores its versions")
    add("--adapter", help="serve each version as the LoRA adapter of this name")
    add("--prefix", help="load only the tensors whose names begin with this, without it")
    add("--subset", action="store_true", help="let the channel hold tensors that the model lacks")
    add("--pause", choices=["wait", "keep", "abort"], help="what becomes of running requests")
    for option, meaning in (
        ("--min-interval", "the least time between two updates"),
        ("--timeout", "how long to wait for the server, the channel or a lost learner; may be inf"),
        ("--poll", "the time between looks at the channel"),
    ):
        add(option, type=float, metavar="SECONDS", help=meaning)
    return parser


def _close_on_signal(updater: Updater[str]) -> None:
    """An exception could strike while the engine is paused, whereas `close` waits for the update to
    end. A second signal ends the process at once."""

    def close(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=updater.close).start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, close)


def main() -> int:
    options = vars(_parser().parse_args())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logger = logging.getLogger("weightcast")
    try:
        with Updater(**options) as updater:
            _close_on_signal(updater)
            last = updater.run()
    except ClosedError:
        return 0
    except Error as error:
        logger.error("%s", error)
        return 1
    logger.info("the learner has finished at version %d", last)
    return 0


if __name__ == "__main__":
    sys.exit(main())
