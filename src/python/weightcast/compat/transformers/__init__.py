"""Publishes and fills models of transformers and PEFT under the names of their checkpoints.

docs/guides/transformers.md is the manual. The conversions and merges are those libraries' own, so
nothing here knows an architecture. It uses only weightcast's public API.
"""

from ._peft import check_adapter
from ._publisher import Publisher
from ._subscriber import Subscriber

__all__ = ["Publisher", "Subscriber", "check_adapter"]
