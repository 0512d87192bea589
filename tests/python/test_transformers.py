"""Models of transformers travel under the names of their checkpoints, and arrive as they would from
files. Every expected value is what `save_pretrained` or `from_pretrained` gives."""

import copy
import logging
import pickle
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

import places
import weightcast
from support import PATIENCE, assert_same, until
from tiny_transformers import Allocations, published, randomised, saved, served, tiny
from weightcast import _meta

pytestmark = pytest.mark.heavy

LLAMA, MIXTRAL, LLAVA = "LlamaForCausalLM", "MixtralForCausalLM", "LlavaForConditionalGeneration"
NOMIC = "NomicBertModel"  # whose checkpoints fuse tensors that the model keeps apart

RENAMED = [
    "DeiTModel",
    "Gemma3ForConditionalGeneration",
    "GPTNeoXForCausalLM",
    "GraniteMoeForCausalLM",
    LLAVA,
    "Mistral3ForConditionalGeneration",
    "PaliGemmaForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen2VLForConditionalGeneration",
    "ViTModel",
]
FUSED = [
    "DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM",
    "Ernie4_5_MoeForCausalLM",
    "Glm4MoeForCausalLM",
    "JambaForCausalLM",
    "MiniMaxM2ForCausalLM",
    MIXTRAL,
    "OlmoeForCausalLM",
    "OlmoHybridForCausalLM",
    "PhimoeForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3NextForCausalLM",
]
SPLIT = ["JinaEmbeddingsV3Model", "Kimi_K25ForConditionalGeneration", NOMIC]
EACH_KIND = pytest.mark.parametrize("architecture", [LLAVA, MIXTRAL, NOMIC])


@pytest.fixture(scope="module")
def compat():
    import weightcast.compat.transformers

    return weightcast.compat.transformers


def check_publish_and_save(compat, name, model, folder):
    tensors, files = saved(model, folder / "theirs")
    with compat.Publisher(name, model) as publisher:
        assert publisher.publish(meta={"loss": 1}) == 1
        arrived, meta = published(name)
        weightcast.save(name, f"{folder}/ours/")
    assert_same(arrived, tensors)
    assert meta == files | {"loss": 1}
    loaded, report = type(model).from_pretrained(folder / "ours", output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded, model)
    return tensors


@pytest.mark.parametrize("architecture", RENAMED + FUSED + SPLIT)
def test_a_converted_architecture_is_published_saved_and_served(
    compat, name, tmp_path, architecture
):
    learner, actor = tiny(architecture), tiny(architecture, seed=1)
    tensors = check_publish_and_save(compat, name, learner, tmp_path)
    assert tensors.keys() - learner.state_dict().keys()
    with served(name, tmp_path / "theirs"), compat.Subscriber(name, actor) as subscriber:
        subscriber.pull()
    assert_same(actor, type(actor).from_pretrained(tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2"),  # has buffers that the model ignores
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),  # bfloat16, and a tie
        ("AutoModel", "facebook/dinov2-small"),  # is renamed
        ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),  # has position_ids
        ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),  # has a long generation_config.json
    ],
)
def test_a_real_checkpoint_is_published_saved_and_served(compat, name, tmp_path, kind, source):
    import transformers

    auto = getattr(transformers, kind)
    learner = auto.from_pretrained(source)
    check_publish_and_save(compat, name, learner, tmp_path)
    actor = copy.deepcopy(learner)
    for parameter in actor.parameters():
        parameter.data.zero_()
    file = transformers.utils.cached_file(source, "model.safetensors")
    with served(name, file), compat.Subscriber(name, actor) as subscriber:
        subscriber.pull()
    assert_same(actor, learner)


@EACH_KIND
def test_each_version_has_the_weights_of_its_moment(compat, name, architecture):
    learner, actor = tiny(architecture), tiny(architecture, seed=1)
    with compat.Publisher(name, learner) as publisher, compat.Subscriber(name, actor) as subscriber:
        for step in 1, 2, 3:
            for parameter in learner.parameters():  # new storage, which is not even dense
                parameter.data = torch.randn(*parameter.shape, 2)[..., 1]
            version = publisher.publish(learner, step=step)
            assert subscriber.pull(at_least=version) == version == subscriber.held.step
            publisher.wait_for_readers(1, timeout=0)
            assert_same(actor, learner)


@EACH_KIND
def test_wrappers_leave_no_trace_in_the_names(compat, name, tmp_path, architecture):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped(model):
        layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
        layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
        return torch.compile(torch.nn.DataParallel(model)).cpu()

    expected, learner, actor = tiny(architecture), tiny(architecture), tiny(architecture, seed=1)
    with compat.Publisher(name, wrapped(learner)) as publisher:
        publisher.publish()
        assert_same(published(name)[0], saved(expected, tmp_path)[0])
        with compat.Subscriber(name, wrapped(actor)) as subscriber:
            subscriber.pull()
    assert_same(actor, learner)


def test_a_publish_that_only_renames_does_not_look_at_the_model_again(compat, name):
    model = tiny(LLAMA, tie_word_embeddings=True)
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        with (
            mock.patch.object(torch.nn.Module, "named_modules", side_effect=AssertionError),
            mock.patch.object(torch.nn.Module, "state_dict", side_effect=AssertionError),
        ):
            assert publisher.publish() == 2


@pytest.mark.parametrize(("architecture", "copies"), [(LLAVA, 0), (MIXTRAL, 0), (NOMIC, 1)])
def test_the_extra_memory_is_that_of_one_tensor(compat, name, architecture, copies):
    learner, actor = (tiny(architecture, seed, num_hidden_layers=8) for seed in (0, 1))
    with compat.Publisher(name, learner) as publisher, compat.Subscriber(name, actor) as subscriber:
        with Allocations() as publishing:
            publisher.publish()
        with Allocations() as pulling:
            subscriber.pull()
    assert publishing.peak == copies * 3 * 24 * 24 * 4  # the fused query, key and value
    assert pulling.peak <= 2 * max(parameter.nbytes for parameter in actor.parameters())
    assert_same(actor, learner)


@pytest.mark.parametrize("architecture", [LLAMA, "DeepseekV3ForCausalLM"])
def test_dtype_converts_parameters_and_reaches_the_configuration(
    compat, name, tmp_path, architecture
):
    model = tiny(architecture)
    exact = dict(model.named_buffers())
    tensors = {k: v if k in exact else v.bfloat16() for k, v in saved(model, tmp_path)[0].items()}
    with compat.Publisher(name, model, dtype=torch.bfloat16) as publisher:
        publisher.publish()
        arrived, meta = published(name)
    assert_same(arrived, tensors)
    assert meta["config.json"]["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("architecture", "changed"),
    [(LLAMA, "lm_head.weight"), (MIXTRAL, "model.layers.1.mlp.experts.gate_up_proj")],
)
def test_only_takes_the_models_own_names(compat, name, tmp_path, architecture, changed):
    model = tiny(architecture, tie_word_embeddings=True)
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        model.get_parameter(changed).data.add_(1)
        expected = saved(model, tmp_path)[0]
        model.model.norm.weight.data.add_(1)
        publisher.publish(only=[changed])
        assert_same(published(name)[0], expected)
        with pytest.raises(weightcast.MismatchError, match="only names 'nothing'"):
            publisher.publish(only=["nothing"])


@pytest.mark.parametrize("architecture", [LLAVA, MIXTRAL])
def test_a_learner_resumes_from_a_remote(compat, name, remote, architecture):
    first, second = tiny(architecture), tiny(architecture, seed=1)
    with compat.Publisher(name, first, remote=remote) as publisher:
        publisher.publish(step=7)
    with compat.Publisher(name, second, remote=remote, resume=True) as publisher:
        assert publisher.resumed[:2] == (1, 7)
        assert_same(second, first)
        assert publisher.publish() == 2


@EACH_KIND
def test_an_actor_reads_a_remote(compat, name, remote, architecture):
    learner, actor = tiny(architecture), tiny(architecture, seed=1)
    with compat.Publisher(name, learner, remote=remote) as publisher:
        publisher.publish()
    with compat.Subscriber(name, actor, remote=remote) as subscriber:
        assert subscriber.pull() == 1
    assert_same(actor, learner)


@pytest.mark.parametrize("architecture", [LLAMA, MIXTRAL])
def test_a_model_that_no_longer_fits_its_channel_is_refused(compat, name, architecture):
    model = tiny(architecture, tie_word_embeddings=True)
    with compat.Publisher(name, model) as publisher:
        model.model.extra = torch.nn.Linear(1, 1, bias=False)
        with pytest.raises(weightcast.MismatchError, match=r"extra\.weight"):
            publisher.publish()
        del model.model.extra
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
        with pytest.raises(weightcast.MismatchError, match="no longer tied"):
            publisher.publish()
        assert publisher.version == 0


def test_a_large_configuration_loses_its_second_list_of_labels_and_then_is_left_out(
    compat, name, caplog
):
    def meta_with(labels):
        model = tiny("ViTForImageClassification", num_labels=labels)
        with compat.Publisher(name, model) as publisher:
            publisher.publish()
            return published(name)[1]

    config = meta_with(2000)["config.json"]
    assert len(config["id2label"]) == 2000 and "label2id" not in config
    assert meta_with(4000) == {}
    assert "too large to be published" in caplog.text


def test_the_configuration_is_encoded_once_and_still_shares_the_meta(compat, name):
    model = tiny("ViTForImageClassification", num_labels=1000)
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        first = published(name)[1]
        with mock.patch.object(_meta, "_dump", wraps=_meta._dump) as dump:
            publisher.publish(meta={'"é': [0.5, None]})
        assert published(name)[1] == first | {'"é': [0.5, None]}
        assert 0 < sum(len(repr(call.args)) for call in dump.call_args_list) < 100
        publisher.publish(meta={"config.json": 1})
        assert published(name)[1] == {"config.json": 1}
        with pytest.raises(weightcast.LimitError, match="too large"):
            publisher.publish(meta={"notes": "x" * 50_000})


def test_what_cannot_work_is_refused(compat, name):
    model, invalid = tiny(NOMIC), weightcast.InvalidError
    for options, message in [
        ({"rename": str.upper}, "rename cannot be used"),
        ({"resume": True}, "resume cannot undo"),
        ({"ema_decay": 0.9}, "ema_decay cannot be used"),
        ({"adapter": True}, "this one has none"),
        ({"adapter": "math"}, "True or False"),
    ]:
        with pytest.raises(invalid, match=message):
            compat.Publisher(name, model, **options)
    quantised = tiny(LLAMA)
    quantised.hf_quantizer = object()
    flattened = tiny(LLAMA)
    flattened.lm_head.weight.ds_id = 0  # as DeepSpeed marks its shards
    for kind in compat.Publisher, compat.Subscriber:
        with pytest.raises(invalid, match="ZeRO-3 flatten"):
            kind(name, flattened)
        with pytest.raises(invalid, match="expected a model of transformers"):
            kind(name, torch.nn.Linear(1, 1))
        with pytest.raises(invalid, match="is on the meta device"):
            kind(name, tiny(LLAMA).to("meta"))
        with pytest.raises(invalid, match="is quantised"):
            kind(name, quantised)
    with compat.Publisher(name, model) as publisher, compat.Subscriber(name, model) as subscriber:
        for call, message in [
            (lambda: publisher.publish(meta=[1]), "must be a mapping"),
            (lambda: publisher.publish(only="embeddings"), "list of tensor names"),
            (lambda: publisher.publish(quantised), "only the model it was made with"),
            (lambda: subscriber.pull(quantised), "only the model it was made with"),
            (lambda: subscriber.read(model), "only the model it was made with"),
            (lambda: compat.Publisher.attach(name), "only a weightcast.Publisher"),
            (lambda: pickle.dumps(publisher), "cannot be pickled"),
            (lambda: pickle.dumps(subscriber), "cannot be pickled"),
        ]:
            with pytest.raises(invalid, match=message):
                call()


def test_a_release_without_the_conversion_code_is_refused(tmp_path):
    (tmp_path / "transformers.py").write_text('__version__ = "4.57.0"')
    program = [sys.executable, "-c", "import weightcast.compat.transformers"]
    error = subprocess.run(
        program, cwd=tmp_path, capture_output=True, text=True, check=False
    ).stderr
    assert "UnavailableError: weightcast supports" in error and "4.57.0 lacks them" in error


def test_the_plain_subscribers_error_points_here(compat, name):
    model, advice = tiny(MIXTRAL), "use weightcast.compat.transformers.Subscriber"
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        with pytest.raises(weightcast.MismatchError, match=advice):
            weightcast.Subscriber(name, model)
        with weightcast.Subscriber(name) as plain:
            with pytest.raises(weightcast.MismatchError, match=advice):
                plain.pull(model)
            with pytest.raises(weightcast.MismatchError) as caught:
                plain.pull(torch.nn.Linear(1, 1))
    assert advice not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 3}, r"nothing for the model's tensor 'model\.layers\.2\."),
        ({"num_local_experts": 4}, r"has the shape \[4, 40, 24\], but"),
        ({"vocab_size": 51}, r"embed_tokens\.weight"),
    ],
)
def test_a_model_of_other_sizes_is_refused_when_it_subscribes(compat, name, settings, message):
    with compat.Publisher(name, tiny(MIXTRAL)):
        with pytest.raises(weightcast.MismatchError, match=message):
            compat.Subscriber(name, tiny(MIXTRAL, **settings))
        assert weightcast.stat(name).participants == 1


def test_quantised_experts_are_not_cast_without_their_scales(compat, name, tmp_path):
    tensors = saved(model := tiny(MIXTRAL), tmp_path)[0]
    tensors |= {k: v.to(torch.float8_e4m3fn) for k, v in tensors.items() if ".experts." in k}
    with (
        weightcast.Publisher(name, tensors),
        pytest.raises(weightcast.MismatchError, match="is float8_e4m3fn"),
    ):
        compat.Subscriber(name, model)


def test_a_base_model_takes_its_part_and_warns_of_the_rest(compat, name, caplog):
    learner, actor = tiny(MIXTRAL), tiny("MixtralModel", seed=1)
    with compat.Publisher(name, learner) as publisher, caplog.at_level(logging.WARNING):
        publisher.publish()
        with compat.Subscriber(name, actor, subset=True) as subscriber:
            subscriber.pull()
        assert not caplog.text
        compat.Subscriber(name, actor).close()
        assert "MixtralModel does not use: 'lm_head.weight'" in caplog.text
    assert_same(actor, learner.model)


def test_a_plain_publisher_fills_a_subscriber_too(compat, name):
    learner, actor = tiny(MIXTRAL), tiny(MIXTRAL, seed=1)
    with weightcast.Publisher(name, learner) as pub, compat.Subscriber(name, actor) as subscriber:
        assert pub.publish() == subscriber.pull()
    assert_same(actor, learner)


def test_a_pull_converts_again_only_after_a_change(compat, name):
    learner, actor = tiny(MIXTRAL), tiny(MIXTRAL, seed=1)
    experts = actor.model.layers[0].mlp.experts.down_proj
    with compat.Publisher(name, learner) as publisher, compat.Subscriber(name, actor) as subscriber:
        publisher.publish()
        subscriber.pull()
        with Allocations() as idle:
            subscriber.pull()
        assert idle.peak == 0
        experts.grad = torch.ones_like(experts)
        torch.optim.Adam([experts], fused=True).step()
        subscriber.pull()
        assert_same(actor, learner)
        experts.data.zero_()  # which PyTorch does not record
        subscriber.pull(actor)
        assert_same(actor, learner)


def test_no_version_is_held_after_an_interrupted_conversion(compat, name):
    learner, actor = tiny(MIXTRAL), tiny(MIXTRAL, seed=1)
    with compat.Publisher(name, learner) as publisher, compat.Subscriber(name, actor) as subscriber:
        publisher.publish()
        with (
            mock.patch("torch.cat", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            subscriber.pull()
        assert subscriber.held.number == 0
        with pytest.raises(weightcast.TimeoutError):
            publisher.wait_for_readers(1, timeout=0)
        assert subscriber.pull() == 1
    assert_same(actor, learner)


@pytest.mark.parametrize("slots", [None, 1])
def test_a_following_actor_has_whole_versions_while_the_learner_runs_ahead(compat, name, slots):
    learner, actor, seen = tiny(MIXTRAL), tiny(MIXTRAL, seed=1), []

    def learn():
        with publisher:
            while len(seen) < 10:
                for parameter in learner.parameters():
                    parameter.data.fill_(publisher.version + 1)
                publisher.publish(timeout=PATIENCE)

    publisher = compat.Publisher(name, learner, slots=slots)
    with compat.Subscriber(name, actor) as subscriber:
        threading.Thread(target=learn, daemon=True).start()
        for version in subscriber.follow(wait=True, timeout=0):
            assert all((parameter == version).all() for parameter in actor.parameters())
            seen.append(version)
    assert len(seen) >= 10 and seen == sorted(set(seen))


def test_a_following_actor_outlasts_a_lost_learner(compat, name):
    learner, actor = tiny(MIXTRAL), tiny(MIXTRAL, seed=1)
    publisher = compat.Publisher(name, learner)
    with compat.Subscriber(name, actor) as subscriber:
        versions = subscriber.follow()
        with pytest.raises(ZeroDivisionError), publisher:
            assert publisher.publish() == next(versions)
            raise ZeroDivisionError
        assert [next(versions), next(versions)] == [1, 1]
        with compat.Publisher(name, randomised(learner)) as successor:
            successor.publish()
            until(lambda: next(versions) == 2)
    assert_same(actor, learner)


@EACH_KIND
def test_the_actor_gets_what_the_learner_has_on_its_device(name, tmp_path, place, architecture):
    places.need_pytorch_kernels()
    from weightcast.compat import transformers as compat

    learner, actor = (tiny(architecture, seed).to(place.device) for seed in (0, 1))
    with compat.Publisher(name, learner) as publisher, compat.Subscriber(name, actor) as subscriber:
        for _ in range(3):
            randomised(learner)
            subscriber.pull(at_least=publisher.publish())
            assert_same(actor, learner)
        assert subscriber.transport.device == place.device
        assert_same(published(name)[0], saved(learner, tmp_path)[0])
