"""The lock for imports that are put off until a feature is first used.

A child that is forked while another thread imports a module inherits that module's lock, and would
wait for it for ever. So every such import happens in a `with importing:` block, and a fork waits
for the block to end. The lock is reentrant, for signal handlers that import or fork.

No such block may import `logging`, which has a fork hook of its own. That hook would run first, and
take a lock that the rest of the import needs. Warnings go through `_waiting.warn` instead.
"""

import contextlib
import os
import threading

# A finalizer or an import hook that runs in the block may need a lock that the fork holds.
_LONGEST_WAIT = 10  # seconds

importing = threading.RLock()


def _before_fork() -> None:
    importing.acquire(timeout=_LONGEST_WAIT)


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # the wait has run out
        importing.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
