"""Parameters, and the sums of their gradients, shared between processes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, TypeAlias

from .._channel.publisher import Publisher
from .._channel.subscriber import Subscriber
from .._errors import InvalidTypeError, MismatchError, MissingKeyError, RefusedError, nearest
from .._types import Device
from .._weights.arguments import AUTO, HOST, device_number, dtype_name
from .._weights.blanks import NUMPY
from .._weights.spec import listed
from .reducer import Timeout, Worker, existence_timeout, log_resumed, positive

Key: TypeAlias = tuple[int, str]


def _tensor_name(key: object) -> str:
    """The name under which the channel and the reducer hold a key's tensor."""
    if (
        isinstance(key, tuple)
        and len(key) == 2
        and isinstance(key[0], Integral)
        and isinstance(key[1], str)
    ):
        return f"{int(key[0])}/{key[1]}"
    raise InvalidTypeError(f"a key must be (model_id, name), an int and a str, not {key!r}")


def _key_of(text: str) -> Key:
    model_id, _, name = text.partition("/")
    try:
        return int(model_id), name
    except ValueError:
        raise RefusedError(f"tensor {text!r} is not a parameter server's") from None


def _flagged(keys: tuple[Key, ...], flags: bytes) -> list[Key]:
    """As `itertools.compress`, which would take a step for each key that is not flagged too."""
    found, position = [], -1
    while (position := flags.find(1, position + 1)) >= 0:
        found.append(keys[position])
    return found


class _ResumingPublisher(Publisher):
    """Adopts the parameters that workers have kept alive since the last owner went."""

    _resumes = True


class ParamServer(Worker):
    """Creates the server `name` with these parameters, and owns it.

    Arrays that go in are copied. Those that come out are the caller's own, new and writable: of
    the framework and on the device of its last gradient or else of `params`; failing both, NumPy's.
    Any `Subscriber` can follow the parameters under the same name, as "MODEL_ID/NAME".

    An owner that restarts while workers hold the server in host memory finds the parameters and
    gradients as they left them, and `params` only describes them, unless `resume` is false.

    Args:
        name: What workers find it by. It also takes the name `name + ".grads"`.
        params: Arrays by `(model_id, name)`. The keys, shapes and dtypes are fixed from here on.
        rank: Gradients are summed in order of their workers' ranks, and else of arrival.
        memory: Where they are all kept: "host", "cuda", "cuda:1", or where `params` are.
        workers: How many open objects may add gradients. By default 8, and more for small models.
        finite_only: Drop sums that hold an infinity or a NaN; `take_grads` then gives none.
        resume: Keep the parameters and gradients that workers hold from an earlier owner.
        timeout: Seconds that any call may wait for another process; by default 60.

    Attributes:
        grad_norm: The norm before clipping, after a `take_grads` that computed one; else 0.

    Raises:
        ExistsError: A live process owns the name.
    """

    _is_sum = True
    _suffix = ".grads"  # the bare name is that of the parameters' channel

    def __init__(
        self,
        name: str,
        params: Mapping[Key, Any],
        *,
        rank: int | None = None,
        memory: Device = "auto",
        workers: int | None = None,
        finite_only: bool = False,
        resume: bool = True,
        timeout: Timeout = ...,
    ) -> None:
        if not isinstance(name, str) or not isinstance(params, Mapping):
            raise InvalidTypeError("a server takes a str and a mapping from keys to arrays")
        values = {_tensor_name(key): value for key, value in params.items()}
        tensors = listed(values, writable=False)
        where = device_number(memory, near=tensors.device())
        where = tensors.device() if where == AUTO else where
        super().__init__(name, rank, timeout, tensors, memory, workers, finite_only, resume)
        with contextlib.ExitStack() as undo:
            undo.callback(self._handle.abandon)
            # The channel is made from new arrays, since it would tie two keys that share one. They
            # are sorted so that a successor can resume whatever the order of its keys.
            untied = {text: NUMPY.make(self._layout[text]) for text in sorted(values)}
            publisher = undo.enter_context(
                (_ResumingPublisher if resume else Publisher)(
                    name, untied, memory="host" if where == HOST else f"cuda:{where - 1}"
                )
            )
            self._start(publisher, undo)
            if resume and self.version != 0:
                self.resumed = True
            else:
                publisher.publish(values, timeout=self._timeout)
                publisher.flush()
            undo.pop_all()
        if self.resumed:
            log_resumed(self)

    @classmethod
    def attach(cls, name: str, rank: int | None = None, *, timeout: Timeout = ...) -> ParamServer:
        """Opens the server as a further worker, waiting for it to exist and to have parameters."""
        self = cls.__new__(cls)
        with contextlib.ExitStack() as undo:
            publisher = undo.enter_context(
                Publisher.attach(name, timeout=existence_timeout(timeout))
            )
            Worker.__init__(self, name, rank, timeout)
            undo.callback(self._handle.abandon)
            self._start(publisher, undo)
            # Without this wait, the owner's first publish would overwrite what is set here.
            self._subscriber.snapshot().close()
            undo.pop_all()
        return self

    def _start(self, publisher: Publisher, undo: contextlib.ExitStack) -> None:
        self._publisher = publisher
        self._names = {_key_of(text): text for text in self._layout}
        self._keys = tuple(self._names)
        self._positions = {key: position for position, key in enumerate(self._keys)}
        self._checked_dtypes: dict[str, object] = {}
        self._subscriber = Subscriber(publisher.name, subset=True, timeout=self._timeout)
        undo.callback(self._subscriber.close)
        self.grad_norm = 0.0

    def _await_new_owners_params(self) -> None:
        """Only a new subscriber refuses the version that an earlier owner has left."""
        with Subscriber(self._name, timeout=self._timeout) as newcomer:
            newcomer.snapshot().close()

    def _name_of(self, key: Key) -> str:
        if key not in self._names:
            self._require_open()
            hint = nearest(key, self._names)
            raise MissingKeyError(f"server {self._name!r} has no parameter {key!r}{hint}")
        return self._names[key]

    def _new_arrays(self, keys: Iterable[Key]) -> dict[str, Any]:
        self._require_open()
        return {text: self._blanks.make(self._layout[text]) for text in map(self._name_of, keys)}

    @property
    def version(self) -> int:
        """Rises whenever parameters are set."""
        return self._subscriber.version

    @property
    def param_keys(self) -> tuple[Key, ...]:
        """Every `(model_id, name)`."""
        self._require_open()
        return self._keys

    @property
    def grad_keys(self) -> tuple[Key, ...]:
        """Those for which any worker has a gradient that is not yet taken."""
        return tuple(_flagged(self._keys, self._handle.pending(self._timeout)))

    def has_param(self, model_id: int, name: str) -> bool:
        """Whether the key is among `param_keys`."""
        self._require_open()
        return (model_id, name) in self._names

    def has_grad(self, model_id: int, name: str) -> bool:
        """Whether the key is among `grad_keys`."""
        pending = self._handle.pending(self._timeout)
        return (model_id, name) in self._positions and pending[self._positions[model_id, name]] == 1

    def get_param(self, model_id: int, name: str) -> Any:
        """A copy of one parameter."""
        return self.get_params([(model_id, name)])[model_id, name]

    def get_params(self, keys: Iterable[Key] | None = None) -> dict[Key, Any]:
        """Copies of those parameters, or of all, from one version."""
        keys = self._keys if keys is None else tuple(keys)
        arrays = self._new_arrays(keys)
        self._subscriber._pull(arrays, None, waits=True)
        return {key: arrays[self._names[key]] for key in keys}

    def set_param(self, model_id: int, name: str, value: Any) -> None:
        """Sets one parameter for every process."""
        self.set_params({(model_id, name): value})

    def set_params(self, params: Mapping[Key, Any]) -> None:
        """Sets several as one version, which is visible when this returns."""
        self._require_open()
        values = {self._name_of(key): value for key, value in params.items()}
        for text, value in values.items():
            self._require_dtype(text, getattr(value, "dtype", None))
        if not values:
            return
        try:
            self._publisher.publish(values, only=values, timeout=self._timeout)
        except MismatchError:  # a partial publish fails until a new owner has set all parameters
            self._await_new_owners_params()
            self._publisher.publish(values, only=values, timeout=self._timeout)
        self._publisher.flush()

    def _require_dtype(self, text: str, dtype: object) -> None:
        """A publish would cast it. NumPy is slow to name a dtype, so one that passed is kept."""
        if dtype is None or dtype is self._checked_dtypes.get(text):
            return
        if (given := dtype_name(dtype)) != (stored := self._layout[text].dtype):
            raise MismatchError(f"parameter {text!r} is {given} here, but stored as {stored}")
        self._checked_dtypes[text] = dtype

    def get_grad(self, model_id: int, name: str) -> Any:
        """A copy of one parameter's sum so far, over all workers. It stays there to be taken."""
        key = model_id, name
        arrays = self._new_arrays([key])
        _, _, contributed = self._fold(listed(arrays, writable=True), peek=True)
        if 1 not in contributed:
            raise MissingKeyError(f"server {self._name!r} has no gradient for {key!r}")
        return arrays[self._names[key]]

    def set_grad(self, model_id: int, name: str, value: Any) -> None:
        """Replaces one parameter's sum, whoever added to it."""
        self._add_grad((model_id, name), value, replace=True)

    def inc_grad(self, model_id: int, name: str, value: Any) -> None:
        """Adds to one parameter's sum."""
        self._add_grad((model_id, name), value, replace=False)

    def _add_grad(self, key: Key, value: Any, replace: bool) -> None:
        self._contribute(listed({self._name_of(key): value}, writable=False), 1, replace)

    def take_grads(self, max_norm: float | None = None) -> dict[Key, Any]:
        """Returns the sums since the last call by any process, and clears them in the same step.

        Args:
            max_norm: Scale them down together to at most this norm. `math.inf` only measures it.
        """
        limit = 0 if max_norm is None else positive(max_norm, "max_norm")
        if not (keys := self.grad_keys):
            self.grad_norm = 0.0
            return {}
        try:
            return self._take(keys, limit)
        except MismatchError:  # a worker has added to another key meanwhile
            return self._take(self._keys, limit)

    def _take(self, keys: tuple[Key, ...], max_norm: float) -> dict[Key, Any]:
        """It fails, and takes nothing, if any other key has a gradient."""
        arrays = self._new_arrays(keys)
        version, self.grad_norm, contributed = self._fold(
            listed(arrays, writable=True), strict=True, max_norm=max_norm
        )
        sums = zip(keys, arrays.values(), strict=True)
        return {key: grad for key, grad in sums if version and contributed[self._positions[key]]}

    def flush(self) -> None:
        """Returns once this object's gradients can be taken. With CPU arrays they already can."""
        self._handle.flush(self._timeout)

    def _abandon(self, error: BaseException) -> None:
        self._publisher._abandon(error)
        super()._abandon(error)

    def close(self) -> None:
        """Safe twice and from any thread. Its gradients stay to be taken."""
        with contextlib.closing(self._publisher), contextlib.closing(self._subscriber):
            super().close()
