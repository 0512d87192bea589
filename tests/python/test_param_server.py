"""ParamServer, and thinc models trained through it."""

import contextlib
import copy
import math
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import places
import weightcast
from support import Child
from weightcast import ParamServer
from weightcast._weights.blanks import Blanks
from weightcast.compat import thinc as compat

W, B = (3, "W"), (3, "b/ias")


def full(value, size=4):
    return np.full(size, value, np.float32)


def test_the_nine_members_behave_as_thincs_do(name, place):
    def tensor(value):
        return place.tensor(full(value))

    zeros = tensor(0)
    with ParamServer(name, {W: zeros, B: zeros}) as a, ParamServer.attach(name) as b:
        assert a.param_keys == b.param_keys == (W, B)
        assert (b.has_param(*W), b.has_param(4, "W"), b.has_grad(*W)) == (True, False, False)
        b.set_param(*W, tensor(7))
        assert (a.get_param(*W).tolist(), a.get_param(*B).tolist()) == ([7] * 4, [0] * 4)

        for server, value in ((a, 1), (b, 2), (b, 4)):
            server.inc_grad(*B, tensor(value))
            server.flush()
        assert (a.grad_keys, a.has_grad(*B)) == ((B,), True)
        assert a.get_grad(*B).tolist() == [7] * 4
        a.set_grad(*B, tensor(10))
        b.inc_grad(*B, tensor(1))
        assert {key: grad.tolist() for key, grad in b.take_grads().items()} == {B: [11] * 4}
        assert (a.take_grads(), a.grad_keys) == ({}, ())


def test_a_missing_key_or_a_wrong_array_changes_nothing(name):
    with ParamServer(name, {W: full(5), B: full(0)}) as server:
        server.inc_grad(*W, full(1))
        server.set_param(*W, full(5))  # a dtype that has passed lets no other through
        for method in (server.get_param, server.get_grad):
            with pytest.raises(KeyError, match=r"no parameter .* nearest name is \(3, 'W'\)"):
                method(9, "W")
        with pytest.raises(KeyError, match="no gradient"):
            server.get_grad(*B)
        for method in (server.set_param, server.set_grad, server.inc_grad):
            with pytest.raises(weightcast.MissingKeyError):
                method(9, "W", full(1))
            for wrong in (full(1, size=1), np.ones(4), np.ones(4, np.int32)):
                with pytest.raises(weightcast.MismatchError, match="3/W"):
                    method(*W, wrong)
        assert server.get_param(*W).tolist() == [5] * 4
        assert server.take_grads()[W].tolist() == [1] * 4
    with pytest.raises(weightcast.ClosedError):
        server.get_param(*W)


def test_a_failed_creation_leaves_no_name_taken(name):
    with pytest.raises(weightcast.InvalidTypeError, match="model_id"):
        ParamServer(name, {"W": full(0)})
    with weightcast.Publisher(name, {"x": full(0)}), pytest.raises(weightcast.ExistsError):
        ParamServer(name, {W: full(0)})
    with ParamServer(name, {W: full(0)}), pytest.raises(weightcast.RefusedError, match="sums"):
        weightcast.RunningState.attach(name + ".grads")


def own(name):
    with ParamServer(name, {W: full(0), B: full(0)}):
        yield


def test_a_restarted_owner_keeps_what_was_trained(name, caplog):
    with Child(own, name) as owner:
        owner.step()
        worker = ParamServer.attach(name)
        worker.set_param(*W, full(7))
        worker.inc_grad(*W, full(2))
    with worker, ParamServer(name, {W: full(0), B: full(0)}) as successor:
        assert successor.version == worker.version == 2
        assert successor.resumed
        assert ["resume=False" in message for message in caplog.messages] == [True]
        with ParamServer.attach(name, timeout=5) as newcomer:
            newcomer.set_param(*B, full(3))
        for server in (worker, successor):
            assert [value[0] for value in server.get_params().values()] == [7, 3]
        assert successor.take_grads()[W].tolist() == [2] * 4


def test_a_successor_starts_afresh_on_request(name, caplog):
    with ParamServer(name, {W: full(0), B: full(0)}):
        worker = ParamServer.attach(name)
        worker.set_param(*W, full(7))
        worker.inc_grad(*W, full(2))
    with worker, ParamServer(name, {B: full(1), W: full(3)}, resume=False) as successor:
        assert not successor.resumed
        assert not caplog.records
        assert successor.take_grads() == {}
        np.testing.assert_equal(worker.get_params(), {W: full(3), B: full(1)})
        worker.set_param(*B, full(4))
        worker.inc_grad(*W, full(5))
        np.testing.assert_equal(successor.get_params(), {W: full(3), B: full(4)})
        np.testing.assert_equal(successor.take_grads(), {W: full(5)})


def test_a_successor_with_its_keys_in_another_order_keeps_the_parameters_too(name):
    with ParamServer(name, {W: full(0), B: full(0)}):
        worker = ParamServer.attach(name)
        worker.set_param(*W, full(7))
    with worker, ParamServer(name, {B: full(0), W: full(0)}) as successor:
        assert successor.get_param(*W).tolist() == [7] * 4


@contextlib.contextmanager
def before_the_first_version(monkeypatch, work):
    """Starts `work` in a thread when an owner is about to publish, and gives it a head start."""
    publish, started = weightcast.Publisher.publish, []

    def publish_late(self, *arguments, **options):
        if not started and "only" not in options:
            started.append(threads.submit(work))
            futures.wait(started, timeout=0.2)
        return publish(self, *arguments, **options)

    monkeypatch.setattr(weightcast.Publisher, "publish", publish_late)
    with ThreadPoolExecutor(1) as threads:
        yield started


@pytest.mark.parametrize("keys", [(W,), (W, B)])
def test_a_parameter_set_straight_after_attaching_stays_set(name, monkeypatch, keys):
    def work():
        with ParamServer.attach(name) as worker:
            worker.set_param(*W, full(7))

    with (
        before_the_first_version(monkeypatch, work) as started,
        ParamServer(name, {key: full(0) for key in keys}) as server,
    ):
        started[0].result()
        assert server.get_param(*W).tolist() == [7] * 4


def test_a_worker_waits_for_a_successor_that_starts_afresh(name, monkeypatch, gpu_for_slots):
    params = {W: full(0), B: full(1)}
    with ParamServer(name, params, memory=gpu_for_slots):
        worker = ParamServer.attach(name)
    with (
        worker,
        before_the_first_version(monkeypatch, lambda: worker.set_param(*W, full(7))) as started,
        ParamServer(name, params, memory=gpu_for_slots) as successor,
    ):
        started[0].result()
        assert [value.tolist()[0] for value in successor.get_params().values()] == [7, 1]


def test_a_worker_that_can_still_read_the_old_parameters_waits_too(name, monkeypatch):
    params = {W: full(0), B: full(1)}
    with ParamServer(name, params):
        worker = ParamServer.attach(name)
    with (
        worker,
        before_the_first_version(monkeypatch, lambda: worker.set_param(*W, full(7))) as started,
        ParamServer(name, params, resume=False) as successor,
    ):
        started[0].result()
        assert [value.tolist()[0] for value in successor.get_params().values()] == [7, 1]


def test_arrays_are_copied_both_ways(name):
    with ParamServer(name, {W: full(1)}) as server:
        mine = full(2)
        server.set_grad(*W, mine)
        server.inc_grad(*W, mine)
        assert mine.tolist() == [2] * 4
        mine += 50
        server.get_param(*W)[:] = 50
        server.get_grad(*W)[:] = 50
        assert server.get_param(*W).tolist() == [1] * 4
        assert server.take_grads()[W].tolist() == [4] * 4


def test_only_the_pending_gradients_are_allocated(name, monkeypatch):
    made, make = [], Blanks.make
    with ParamServer(name, {(i, "W"): full(0) for i in range(50)}) as server:
        monkeypatch.setattr(Blanks, "make", lambda *args: made.append(args) or make(*args))
        for i in (49, 0, 20):
            server.inc_grad(i, "W", full(i))
        assert [server.has_grad(i, "W") for i in (0, 1, 49, 50)] == [True, False, True, False]
        grads = [(key, grad.tolist()) for key, grad in server.take_grads().items()]
        assert (grads, len(made)) == ([((i, "W"), [i] * 4) for i in (0, 20, 49)], 3)


def test_a_gradient_that_arrives_during_a_take_is_not_lost(name, monkeypatch):
    params = {W: full(0), B: full(0), (4, "W"): full(0)}
    with ParamServer(name, params) as server, ParamServer.attach(name) as worker:
        server.inc_grad(*W, full(1))

        def add_and_make(*arguments):
            monkeypatch.undo()
            worker.inc_grad(*B, full(2))
            return Blanks.make(*arguments)

        monkeypatch.setattr(Blanks, "make", add_and_make)
        grads = {key: grad.tolist() for key, grad in server.take_grads().items()}
        assert (grads, server.take_grads()) == ({W: [1] * 4, B: [2] * 4}, {})


def test_threads_that_share_one_object_lose_nothing(name):
    with ParamServer(name, {W: full(0, 10_000)}) as server, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: server.inc_grad(*W, full(1, 10_000)), range(400)))
        assert (server.take_grads()[W] == 400).all()


def add_gradients(server, value):
    gradient = full(value, 1_000_000)
    yield
    for _ in range(500):
        server.inc_grad(*W, gradient)
    yield


@pytest.mark.heavy
def test_four_processes_add_while_another_takes(name):
    with ParamServer(name, {W: full(0, 1_000_000)}, workers=4) as server:
        children = [Child(add_gradients, server, value) for value in (1, 8, 64, 512)]
        for child in children:
            child.step()
        total = full(0, 1_000_000)
        with ThreadPoolExecutor(4) as threads:
            adding = [threads.submit(child.step) for child in children]
            while not all(future.done() for future in adding):
                total += server.take_grads().get(W, 0)
        for child in children:
            child.kill()
        total += server.take_grads().get(W, 0)
    assert (total == 500 * 585).all()


@pytest.mark.parametrize("memory", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sums_are_clipped_as_pytorch_clips_them(name, memory):
    if memory == "cuda":
        places.load_cublas()
    rng = np.random.default_rng(0)
    grads = {W: rng.standard_normal((30, 7), np.float32), B: rng.standard_normal(7, np.float32)}
    params = [torch.nn.Parameter(torch.tensor(grad)) for grad in grads.values()]
    for param in params:
        param.grad = 2 * param.detach()
    norm = torch.nn.utils.clip_grad_norm_(params, 1.5)
    tensors = {key: torch.tensor(grad) for key, grad in grads.items()}
    with ParamServer(name, tensors, memory=memory, finite_only=True) as server:
        for key in [*grads, *grads]:
            server.inc_grad(*key, tensors[key])
        taken = server.take_grads(max_norm=1.5)
        assert server.grad_norm == pytest.approx(norm.item(), rel=1e-6)
        for grad, param in zip(taken.values(), params, strict=True):
            torch.testing.assert_close(grad, param.grad, rtol=1e-6, atol=0)
        server.inc_grad(*B, torch.tensor(full(math.nan, 7)))
        assert (server.take_grads(), math.isnan(server.grad_norm)) == ({}, True)
        assert server.grad_keys == ()


def network(seed, width=16):
    from thinc import api

    for _ in range(seed):  # so that node ids differ between processes
        api.Linear()
    api.fix_random_seed(seed)
    shared = api.Relu(width, width, normalize=True)
    model = api.chain(api.Relu(width, 5), shared, shared, api.Softmax(3, width))
    return model.initialize(X=np.zeros((2, 5), np.float32))


def learn(model, step, rank):
    inputs = np.random.default_rng([step, rank]).standard_normal((32, 5), np.float32)
    guesses, backprop = model.begin_update(inputs)
    errors = guesses - np.eye(3, dtype=np.float32)[inputs[:, :3].argmax(1)]
    backprop(errors / len(inputs))
    return float((errors**2).mean())


def train(name, rank):
    model = network(seed=1 + rank)
    with compat.attach(model, name, rank):
        step = yield
        while True:
            step = yield learn(model, step, rank)


def params_of(model):
    return [node.get_param(name) for node in model.walk() for name in node.param_names]


@pytest.mark.heavy
def test_two_workers_train_a_thinc_model_as_one_process_would(name):
    from thinc.api import Adam

    model, alone = network(seed=0), network(seed=0)
    optimizer, own_optimizer = Adam(0.01), Adam(0.01)
    losses = []
    with (
        compat.share(model, name) as shared,
        Child(train, name, 0) as a,
        Child(train, name, 1) as b,
    ):
        a.step(), b.step()
        assert not shared.step(optimizer)
        for step in range(40):
            losses.append([b.step(step), a.step(step)][::-1])
            assert shared.step(optimizer)
            assert losses[-1] == pytest.approx([learn(alone, step, rank) for rank in (0, 1)], 1e-4)
            alone.finish_update(own_optimizer)
    assert losses[-1][0] < losses[0][0] / 3
    for ours, theirs in zip(params_of(model), params_of(alone), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    assert optimizer.averages.keys() == {
        (node.id, name) for node in model.walk() for name in node.param_names
    }


@pytest.mark.heavy
def test_a_server_is_a_proxy_as_it_is(name):
    from thinc.api import Linear

    layer = Linear(2, 2).initialize()
    with ParamServer(name, {(layer.id, key): layer.get_param(key) for key in "Wb"}) as server:
        layer._params.proxy = server
        layer.set_param("b", full(3, 2))
        outputs, backprop = layer.begin_update(np.zeros((1, 2), np.float32))
        backprop(outputs)
        assert server.take_grads()[layer.id, "b"].tolist() == [3, 3]


@pytest.mark.heavy
def test_a_model_that_cannot_be_shared_is_refused(name):
    from thinc.api import Linear, PyTorchWrapper

    with pytest.raises(weightcast.InvalidError, match="initialize"):
        compat.share(Linear(), name)
    with pytest.raises(weightcast.InvalidError, match="another framework"):
        compat.share(PyTorchWrapper(torch.nn.Linear(1, 1)), name)
    with compat.share(network(0), name), pytest.raises(weightcast.MismatchError, match=r"\[8, 5\]"):
        compat.attach(network(0, width=8), name)


@pytest.mark.heavy
def test_a_deep_copy_of_a_shared_model_is_current_and_independent(name):
    model = network(0)
    with compat.share(model, name) as shared:
        server = shared.server
        server.set_params({key: 0 * value + 5 for key, value in server.get_params().items()})
        copied = copy.deepcopy(model)
        assert all((value == 5).all() for value in params_of(copied))
        for node in copied.walk():
            for key in node.param_names:
                node.get_param(key)[...] = 8
                node.set_param(key, 9 + node.get_param(key))
        learn(copied, 0, 0)
        assert all((value == 5).all() for value in params_of(model))
        assert server.grad_keys == ()
