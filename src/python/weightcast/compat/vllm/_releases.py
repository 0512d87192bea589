"""What differs between vLLM's releases, and the error for one that is not supported."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from weightcast import UnavailableError

_OLDEST = (0, 32)


@contextlib.contextmanager
def needing_interface() -> Iterator[None]:
    """Turns a failure to find some part of vLLM into the error for an unsupported release."""
    import vllm

    try:
        # A build from a checkout without tags calls itself 0.0 or 0.1.
        if (0, 2) <= tuple(vllm.__version_tuple__[:2]) < _OLDEST:
            raise ImportError("it is older")
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise UnavailableError(
            f"weightcast supports the interfaces of vLLM 0.32 and 0.36, and {vllm.__version__} "
            f"has neither: {error}"
        ) from error


def mark_loaded(model: Any, name: str) -> None:
    """Keeps vLLM 0.36 from reporting as missing a parameter filled outside `load_weights`."""
    from vllm.model_executor.model_loader import reload

    if hasattr(reload, "direct"):
        reload.direct.mark_loaded(model, name)


def needs_every_layer(model: Any) -> bool:
    """vLLM 0.36's direct reload processes every layer again, so none can keep its values."""
    from vllm.model_executor.model_loader import reload

    return hasattr(reload, "direct") and bool(reload.direct.reloads_directly(model))


def reload_calls() -> tuple[Callable[[Any], None], Callable[[Any, Any, Any], None]]:
    """This release's `open(model)` and `close(model, model_config, device)` for a reload."""
    with needing_interface():
        from vllm.model_executor.model_loader import reload

        if hasattr(reload, "start_reload"):
            inspect.signature(reload.start_reload).bind("model")
            inspect.signature(reload.finish_reload).bind("model", "model_config", "device")
            return reload.start_reload, reload.finish_reload
        finalize = reload.finalize_layerwise_reload
        return reload.initialize_layerwise_reload, lambda model, config, _: finalize(model, config)
