"""The entry point, which vLLM calls in each of its processes whether or not it uses weightcast."""

import logging


def register() -> None:
    """Names the back end and the loader "weightcast". It never raises, and is safe twice."""
    for step in (_register_backend, _register_loader):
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
