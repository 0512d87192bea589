"""A program for test_nested.py: JAX's trees, on two CPU devices, arrive bit for bit by `read`."""

import sys
from unittest import mock

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import weightcast

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
MESH = Mesh(jax.devices(), "x")


def arrays(tree):
    leaves = filter(equinox.is_array, jax.tree.leaves(tree))
    return [jax.random.key_data(a) if "key" in str(a.dtype) else a for a in leaves]


def bits(tree):
    return [(str(a.dtype), a.shape, np.asarray(a).tobytes()) for a in arrays(tree)]


def placements(tree):
    return [
        (a.sharding, a.committed, a.weak_type) for a in arrays(tree) if isinstance(a, jax.Array)
    ]


def check(make):
    sent, like = make(1), make(2)
    with weightcast.Publisher("jax", like) as pub, weightcast.Subscriber("jax") as sub:
        pub.publish(sent)
        got = sub.read(like)
        assert weightcast.stat("jax").channel.readers[0].pins == 0
        for _ in range(3):
            pub.publish()
    assert bits(got) == bits(sent) != bits(like), make.__name__
    assert jax.tree.structure(got) == jax.tree.structure(like), make.__name__
    assert placements(got) == placements(like), make.__name__


def with_equinox(seed):
    return [equinox.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)), equinox.nn.Dropout(0.1)]


def with_nnx(seed):
    rngs = nnx.Rngs(seed)
    shared = nnx.Linear(2, 2, rngs=rngs)
    return nnx.Sequential(shared, nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), shared)


def with_optax(seed):
    params, adam = {"w": jnp.full(2, seed / 3)}, optax.adam(0.1)
    return params, adam.update(params, adam.init(params))[1]


def sharded(seed):
    values = np.arange(8, dtype=np.float32).reshape(2, 4) / 3 + seed
    return [
        jax.device_put(values.astype(dtype), NamedSharding(MESH, PartitionSpec(*axes)))
        for axes in ((), ("x",), (None, "x"))
        for dtype in (jnp.float32, jnp.bfloat16)
    ] + [jax.device_put(values, jax.devices()[1]), values.astype(jnp.bfloat16), jnp.zeros((0, 2))]


def with_a_target_that_begins_as_the_same_array(seed):
    online = jnp.full(2, seed / 3)
    return {"online": online, "target": online if seed == 2 else online + 1}


def random_bits(seed, count, shape, dtype):
    """They include infinities, subnormal numbers and NaNs with payloads."""
    size = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
    rows = np.random.default_rng(seed).integers(2 if dtype is bool else 256, size=(count, size))
    return [row.astype(np.uint8).view(dtype).reshape(shape) for row in rows]


def with_many_of_a_kind(seed):
    """Some kinds are read as stacks. The others are too rare, too large, weak or without rows."""
    dtypes = jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e5m2, bool
    typed = [random_bits(seed, 8, (2, 256), dtype) for dtype in dtypes]
    shaped = [random_bits(seed, 8, shape, jnp.int32) for shape in ((), (0,), (1 << 15,))]
    rare, weak = random_bits(seed, 2, (3,), jnp.int8), [jnp.full(2, seed / 3)] * 8
    explicit = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    places = None, jax.devices()[1], NamedSharding(explicit, PartitionSpec(None, "x"))
    mixed = [
        [jax.device_put(array, place) for place in places]
        for array in random_bits(seed, 9, (3, 2), jnp.float32)
    ]
    return jax.device_put((typed, shaped, rare)), weak, mixed


def check_stacks():
    check(with_many_of_a_kind)
    sent = random_bits(1, 50, (64,), jnp.float32)
    like = jax.device_put(sent)
    with weightcast.Publisher("jax", sent) as pub, weightcast.Subscriber("jax") as sub:
        pub.publish()
        assert bits(jax.jit(lambda: sub.read(like))()) == bits(sent)  # it must leave no tracer
        first = sub.read(like)
        with mock.patch.object(jax, "device_put", wraps=jax.device_put) as put:
            sub.read(like)
        assert sum(len(call.args[0]) for call in put.call_args_list) == 1
        for setting in (
            jax.disable_jit,
            lambda: jax.debug_nans(True),
            lambda: jax.transfer_guard("disallow"),
            lambda: jax.set_mesh(MESH),
            lambda: jax.default_device(jax.devices()[1]),
        ):
            with setting():
                got, expected = sub.read(like), jax.device_put(sent)
            assert (bits(got), placements(got)) == (bits(sent), placements(expected))
        pub.publish(random_bits(2, 50, (64,), jnp.float32))
        assert bits(sub.read(like)) != bits(first) == bits(sent)
        for array in jax.live_arrays():
            array.delete()
        assert bits(sub.read(jax.device_put(sent))) == bits(random_bits(2, 50, (64,), jnp.float32))


def check_nnx():
    check(with_nnx)
    with weightcast.Publisher("jax", with_nnx(1)) as pub, weightcast.Subscriber("jax") as sub:
        assert "layers.0.kernel" in pub.tensors, pub.tensors
        pub.publish()
        model = sub.read(nnx.eval_shape(lambda: with_nnx(2)))
    assert bits(model) == bits(with_nnx(1)) and model.layers[0] is model.layers[3]


if sys.argv[1:] == ["nnx"]:
    from flax import nnx

    check_nnx()
else:
    for maker in with_equinox, with_optax, sharded, with_a_target_that_begins_as_the_same_array:
        check(maker)
    check_stacks()
assert "torch" not in sys.modules
