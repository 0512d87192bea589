"""The entry point, which vLLM calls in each of its processes whether or not it uses weightcast."""

import logging

from ._protocol import ROUTE


def register() -> None:
    """Names the back end and the loader "weightcast". It never raises, and is safe twice."""
    for step in (_register_backend, _register_loader, _quieten_server):
        try:
            step()
        except Exception:  # a vLLM with another interface, or a second call
            logging.getLogger("weightcast").debug("%s failed", step.__name__, exc_info=True)


def _register_backend() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine("weightcast", f"{__package__}._backend", "Backend")


def _register_loader() -> None:
    from vllm.model_executor.model_loader import register_model_loader

    from ._loader import Loader

    register_model_loader("weightcast")(Loader)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The arguments of uvicorn's line are the client, verb, path, HTTP version and status."""
    line = record.args if isinstance(record.args, tuple) else ()
    return not (len(line) == 5 and str(line[2]).endswith(ROUTE) and line[4] == 200)


def _quieten_server() -> None:
    """An idle updater asks several times a second. Only its own successful requests are dropped."""
    logging.getLogger("uvicorn.access").addFilter(_is_worth_logging)
