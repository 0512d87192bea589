"""Models of transformers on two ranks, under FSDP2 and DDP."""

import contextlib
import copy
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import weightcast
from support import Child, assert_same
from tiny_transformers import published, randomised, saved, tiny, with_lora

pytestmark = pytest.mark.heavy

LLAMA, MIXTRAL = "LlamaForCausalLM", "MixtralForCausalLM"
EXPERTS = ["gate_up_proj", "down_proj"]

# Three experts, and a width of 21, give the ranks shards of unequal size.
MODELS = {
    "tied": lambda: tiny(LLAMA, tie_word_embeddings=True),
    "experts": lambda: tiny(MIXTRAL, intermediate_size=21, experts_implementation="eager"),
    "split": lambda: tiny("NomicBertModel"),
    "lora": lambda: with_lora(tiny(LLAMA), modules_to_save=["lm_head"]),
    "dora": lambda: with_lora(tiny(LLAMA), use_dora=True),
    "lora on experts": lambda: with_lora(tiny(MIXTRAL), target_parameters=EXPERTS),
}


def serve(rank, store):
    """One of two ranks, which calls each function that it is sent."""
    import weightcast.compat.transformers

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    result = None
    while True:
        function, *arguments = yield result
        result = function(weightcast.compat.transformers, *arguments)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("ranks") / "store")
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(serve, rank, store)) for rank in range(2)]

        def on_both(*message):
            for child in children:
                child.begin(message or None)
            return [child.result() for child in children]

        on_both()
        yield on_both


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for layer in next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList)):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_channel(name, whole, adapter=False):
    if dist.get_rank() == 0:
        is_merged = hasattr(whole, "peft_config") and not adapter
        with tempfile.TemporaryDirectory() as folder:
            tensors, files = saved(whole.merge_and_unload() if is_merged else whole, Path(folder))
        arrived, meta = published(name)
        assert_same(arrived, tensors)
        assert meta == files
    dist.barrier()


def publish_shards(compat, name, case, adapter=False):
    """Returns the shapes of the tensors that the last publish gathered."""
    from torch.distributed.tensor import DTensor

    whole, gather = MODELS[case](), DTensor.full_tensor
    model = sharded(copy.deepcopy(whole))
    with compat.Publisher(name, model, adapter=adapter, group=dist.group.WORLD) as publisher:
        publisher.publish()
        with torch.no_grad():
            for parameter in (*whole.parameters(), *model.parameters()):
                parameter.mul_(2)
            model(torch.arange(8)[None])  # which leaves the root's parameters gathered
        with mock.patch.object(DTensor, "full_tensor", autospec=True, side_effect=gather) as calls:
            assert publisher.publish() == 2
        check_channel(name, whole, adapter)
    return {tuple(call.args[0].shape) for call in calls.call_args_list}


@pytest.mark.parametrize(
    ("case", "gathered"),
    [
        ("tied", set()),
        ("experts", set()),
        ("split", {(24, 24)}),
        ("lora", {(4, 24), (24, 4)}),
        ("dora", {(4, 24), (24, 4), (24,), (24, 24)}),
        ("lora on experts", mock.ANY),
    ],
)
def test_fsdp2_gives_the_checkpoint_and_gathers_only_what_it_must(ranks, name, case, gathered):
    assert ranks(publish_shards, name, case) == [gathered] * 2


def test_a_sharded_adapter_is_not_gathered(ranks, name):
    assert ranks(publish_shards, name, "lora", True) == [set()] * 2


def publish_after_a_mistake(compat, name, culprit):
    model, errs = sharded(MODELS["dora"]()), dist.get_rank() == culprit
    with compat.Publisher(name, model, group=dist.group.WORLD) as publisher:
        with pytest.raises(weightcast.Error, match="meta must be a mapping"):
            publisher.publish(meta=[] if errs else None)
        return publisher.publish()


@pytest.mark.parametrize("culprit", [0, 1])
def test_one_ranks_mistake_fails_the_publish_on_both(ranks, name, culprit):
    assert ranks(publish_after_a_mistake, name, culprit) == [1, 1]


def publish_from_two_hosts(compat, name, case):
    folder = Path(os.environ["WEIGHTCAST_DIR"], f"{name}-host-{dist.get_rank()}")
    folder.mkdir()
    with mock.patch.dict(os.environ, WEIGHTCAST_DIR=str(folder)):
        return publish_shards(compat, name, case)


def test_experts_stay_sharded_between_hosts(ranks, name):
    assert ranks(publish_from_two_hosts, name, "experts") == [set()] * 2


def publish_replicas(compat, name, case):
    whole = MODELS[case]()
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
    with compat.Publisher(name, model, group=dist.group.WORLD) as publisher:
        version = publisher.publish()
        check_channel(name, whole)
    return version


@pytest.mark.parametrize("case", ["tied", "experts", "lora"])
def test_ddp(ranks, name, case):
    assert ranks(publish_replicas, name, case) == [1, 1]


def pull_shards(compat, name, case):
    actor = sharded(randomised(MODELS[case]()))
    with pytest.raises(weightcast.InvalidError, match="must publish it with group="):
        compat.Publisher(name, actor)
    with compat.Subscriber(name, actor, group=dist.group.WORLD) as subscriber:
        version = next(subscriber.follow())
    assert_same({key: t.full_tensor() for key, t in actor.state_dict().items()}, MODELS[case]())
    return version


@pytest.mark.parametrize("case", ["tied", "experts", "split"])
def test_a_sharded_actor(ranks, name, case):
    from weightcast.compat.transformers import Publisher

    with Publisher(name, MODELS[case]()) as publisher:
        assert [publisher.publish()] * 2 == ranks(pull_shards, name, case)
