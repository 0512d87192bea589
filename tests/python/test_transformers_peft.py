"""PEFT models are published merged, or as their adapter, and are never changed by it."""

import copy
import json

import pytest
import torch

import places
import weightcast
from support import assert_same
from tiny_transformers import Allocations, published, randomised, saved, served, tiny, with_lora

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning")]

LLAMA, MIXTRAL = "LlamaForCausalLM", "MixtralForCausalLM"
QUERY = "model.layers.0.self_attn.q_proj"
TOKENS = torch.arange(1, 9)[None]


def tied():
    return tiny(LLAMA, tie_word_embeddings=True)


def with_method(kind, **settings):
    import peft

    return peft.get_peft_model(tiny(LLAMA), getattr(peft, kind)(**settings))


LORAS = {
    "plain": lambda: with_lora(tied(), target_modules="all-linear", task_type="CAUSAL_LM"),
    "bfloat16": lambda: with_lora(tiny(LLAMA).bfloat16()),
    "dora": lambda: with_lora(tiny(LLAMA), use_dora=True),
    "rslora": lambda: with_lora(tiny(LLAMA), use_rslora=True, rank_pattern={"o_proj": 2}),
    "biases": lambda: with_lora(tiny(LLAMA, attention_bias=True), lora_bias=True, bias="all"),
    "modules_to_save": lambda: with_lora(tied(), modules_to_save=["lm_head", "norm"]),
    "embeddings": lambda: with_lora(tiny(LLAMA), target_modules=["embed_tokens", "lm_head"]),
    "tokens": lambda: with_lora(tied(), trainable_token_indices=[1, 3]),
    "conv1d": lambda: with_lora(tiny("GPT2LMHeadModel", n_embd=24, n_layer=2), target_modules=None),
    "renamed": lambda: with_lora(tiny("LlavaForConditionalGeneration")),
    "split": lambda: with_lora(tiny("NomicBertModel")),
    "experts": lambda: with_lora(tiny(MIXTRAL), target_parameters=["gate_up_proj", "down_proj"]),
    "attention": lambda: with_lora(tiny("SiglipVisionModel"), target_modules=["attention"]),
}
OTHERS = {
    "ia3": lambda: with_method("IA3Config"),
    "loha": lambda: with_method("LoHaConfig", target_modules=["q_proj"]),
}


@pytest.fixture(scope="module")
def compat():
    import weightcast.compat.transformers

    return weightcast.compat.transformers


def assert_computes_the_same(name, model, folder):
    """The channel's newest version, saved and loaded, computes what the model does."""
    weightcast.save(name, f"{folder}/")
    loaded = type(getattr(model, "get_base_model", lambda: model)()).from_pretrained(folder)
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("case", LORAS | OTHERS)
def test_the_merged_weights_are_pefts_own_and_the_model_is_unchanged(compat, name, tmp_path, case):
    model = (LORAS | OTHERS)[case]()
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        before = copy.deepcopy(randomised(model))
        with torch.autocast("cpu"):
            publisher.publish()
        arrived, meta = published(name)
    assert_same(model, before)
    assert model.get_model_status() == before.get_model_status()
    tensors, files = saved(before.merge_and_unload(), tmp_path)
    assert_same(arrived, tensors)
    assert meta == files


@pytest.mark.parametrize("case", LORAS)
def test_an_adapter_is_published_saved_and_served_as_peft_saves_it(compat, name, tmp_path, case):
    from safetensors.torch import load_file

    learner, actor = LORAS[case](), LORAS[case]()
    with compat.Publisher(name, learner, adapter=True) as publisher:
        publisher.publish()
        randomised(learner)
        publisher.publish()
        arrived, meta = published(name)
        weightcast.save(name, f"{tmp_path}/ours/")
    tensors, files = saved(learner, tmp_path / "theirs")
    assert_same(arrived, tensors)
    assert_same(load_file(tmp_path / "ours/adapter_model.safetensors"), tensors)
    assert meta == files
    with served(name, tmp_path / "theirs"), compat.Subscriber(name, actor, adapter=True) as sub:
        sub.pull()
    assert_same(saved(actor, tmp_path / "actor")[0], tensors)


def test_a_saved_adapter_with_a_grown_vocabulary_loads_in_peft(compat, name, tmp_path):
    """PEFT saves such embeddings under two names."""
    import peft

    def grown():
        model = type(original).from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(60, mean_resizing=False)
        return model

    (original := tiny(LLAMA)).save_pretrained(tmp_path / "base")
    learner = with_lora(grown(), modules_to_save=["embed_tokens", "lm_head"])
    with compat.Publisher(name, learner, adapter=True) as publisher:
        publisher.publish()
        learner.lm_head.weight.data.add_(1)
        publisher.publish(only=[k for k, p in learner.named_parameters() if p.requires_grad])
        assert_same(published(name)[0], saved(learner, tmp_path / "theirs")[0])
        weightcast.save(name, f"{tmp_path}/ours/")
    loaded = peft.PeftModel.from_pretrained(grown(), tmp_path / "ours")
    assert torch.equal(loaded(TOKENS).logits, learner(TOKENS).logits)


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_an_adapter_on_a_tied_weight_unties_it(compat, name, tmp_path, targets):
    """PEFT's own merge would add the adapter to both uses of the weight."""
    model = randomised(with_lora(tied(), target_modules=targets))
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        assert_computes_the_same(name, model, tmp_path)
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]


def test_the_ties_that_an_adapter_leaves_are_loaded(compat, name, tmp_path):
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    base = tiny("BartForConditionalGeneration", **heads)
    model = randomised(with_lora(base, modules_to_save=["lm_head"]))
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        assert_computes_the_same(name, model, tmp_path)


def test_each_version_is_what_the_model_computes_with_its_adapters_of_the_moment(
    compat, name, tmp_path
):
    import peft

    model = with_lora(tiny(LLAMA), modules_to_save=["lm_head"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    randomised(model)

    def check():
        assert_computes_the_same(name, model, tmp_path / str(publisher.publish()))

    with compat.Publisher(name, model) as publisher:
        check()
        with model.disable_adapter():
            check()
        model.set_adapter("other")
        check()
        model.base_model.set_adapter(["default", "other"])
        check()
        with pytest.raises(weightcast.InvalidError, match="needs one active adapter"):
            compat.Publisher(f"{name}-adapter", model, adapter=True)
        model.merge_adapter()
        check()
        model.base_model.disable_adapter_layers()
        check()


def test_an_adapter_that_transformers_has_added(compat, name, tmp_path):
    import peft

    model = tiny(LLAMA)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        assert_computes_the_same(name, model, tmp_path / "merged")
    with compat.Publisher(name, model, adapter=True) as publisher:
        publisher.publish()
        assert_same(published(name)[0], saved(model, tmp_path / "adapter")[0])


@pytest.mark.parametrize("adapter", [False, True])
def test_wrappers_and_only_work_with_a_peft_model(compat, name, tmp_path, adapter):
    expected, model = with_lora(tiny(LLAMA)), with_lora(tiny(LLAMA))
    layers = model.get_base_model().model.layers
    layers[0] = torch.compile(layers[0])
    wrapped = torch.compile(torch.nn.DataParallel(model)).cpu()
    with compat.Publisher(name, wrapped, adapter=adapter) as publisher:
        publisher.publish()
        for each in expected, model:
            each.get_base_model().model.layers[0].self_attn.q_proj.lora_A.default.weight.data += 1
        layers[1].self_attn.q_proj.lora_A.default.weight.data += 1
        publisher.publish(only=[k for k, _ in wrapped.named_parameters() if "layers.0." in k])
        arrived = published(name)[0]
    assert_same(arrived, saved(expected if adapter else expected.merge_and_unload(), tmp_path)[0])


def test_a_merge_takes_the_memory_of_one_layer(compat, name):
    model = with_lora(tiny(LLAMA, num_hidden_layers=8), target_modules="all-linear")
    with compat.Publisher(name, model) as publisher, Allocations() as allocations:
        publisher.publish()
    assert 1 < allocations.peak / model.model.model.layers[0].self_attn.q_proj.weight.nbytes < 2.5


def test_an_adapter_resumes_and_may_have_a_quantised_base(compat, name, remote):
    first, second = with_lora(tiny(LLAMA)), with_lora(tiny(LLAMA))
    for model in first, second:
        model.get_base_model().hf_quantizer = object()
    first.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data += 1
    with compat.Publisher(name, first, adapter=True, remote=remote) as publisher:
        publisher.publish()
    with compat.Publisher(name, second, adapter=True, remote=remote, resume=True) as publisher:
        assert publisher.resumed.number == 1
    assert_same(second, first)
    with pytest.raises(weightcast.InvalidError, match=r"is quantised.*adapter=True"):
        compat.Publisher(name, first)


def test_what_cannot_be_merged_or_filled_is_refused(compat, name):
    prompt = with_method("PromptTuningConfig", num_virtual_tokens=2, task_type="CAUSAL_LM")
    alora = with_lora(tiny(LLAMA), alora_invocation_tokens=[1], task_type="CAUSAL_LM")
    for model, options, message in [
        (prompt, {}, "PromptTuningConfig cannot be merged"),
        (prompt, {"adapter": True}, "needs a LoraConfig"),
        (alora, {}, r"PEFT cannot merge 'model\.layers\.0\.self_attn\.q_proj'"),
        (OTHERS["ia3"](), {"adapter": True}, "and has IA3Config"),
        (LORAS["plain"](), {"resume": True}, "resume cannot undo"),
    ]:
        with pytest.raises(weightcast.InvalidError, match=message):
            compat.Publisher(name, model, **options)
    with pytest.raises(weightcast.InvalidError, match="the model has adapters"):
        compat.Subscriber(name, LORAS["plain"]())
    with compat.Publisher(name, model := tiny(LLAMA)) as publisher:
        with_lora(model)  # which changes the model in place
        with pytest.raises(weightcast.MismatchError, match="q_proj"):
            publisher.publish()


@pytest.mark.parametrize("is_active", [True, False])
@pytest.mark.parametrize("case", ["pissa", "pissa_niter_2", "OLoRA", "kasa"])
def test_an_adapter_that_changed_the_base_is_published_only_merged(
    compat, name, tmp_path, case, is_active
):
    import peft

    settings = {"kasa_config": peft.KasaConfig()} if case == "kasa" else {"init_lora_weights": case}
    model = with_method("LoraConfig", r=2, **settings)
    assert not torch.equal(*(m.get_submodule(QUERY).weight for m in (model.model, tiny(LLAMA))))
    if not is_active and case != "kasa":  # PEFT mixes KaSA with nothing
        model.add_adapter("plain", peft.LoraConfig(r=2))
        model.set_adapter("plain")
    for kind in compat.Publisher, compat.Subscriber:
        with pytest.raises(weightcast.InvalidError, match=f"'default' has .*{case}.* base weights"):
            kind(name, model, adapter=True)
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        assert_computes_the_same(name, model, tmp_path)


@pytest.mark.parametrize("init", [True, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_the_initialisations_that_are_taken_leave_the_base_alone(compat, name, init):
    model = with_method("LoraConfig", r=2, init_lora_weights=init)
    compat.Publisher(name, model, adapter=True).close()
    assert_same(model.unload(), tiny(LLAMA))


def test_an_adapter_is_refused_while_a_base_tensor_is_trained(compat, name):
    import peft

    model = LORAS["modules_to_save"]()
    model.add_adapter("other", peft.LoraConfig(r=2))
    model.set_requires_grad("other")
    compat.Publisher(name, model, adapter=True).close()
    model.model.get_submodule(QUERY).base_layer.requires_grad_()
    with pytest.raises(weightcast.InvalidError, match=f"'{QUERY}.weight' is trainable"):
        compat.Publisher(name, model, adapter=True)


@pytest.mark.parametrize(
    "setting", [{"lora_alpha": 3}, {"use_rslora": True}, {"init_lora_weights": "pissa"}], ids=min
)
def test_an_adapter_with_other_settings_does_not_fill_a_model(compat, name, tmp_path, setting):
    with_method("LoraConfig", **setting).save_pretrained(tmp_path)
    actor = with_method("LoraConfig")
    with served(name, tmp_path), compat.Subscriber(name, actor, adapter=True) as subscriber:
        for pull in subscriber.pull, subscriber.pull, subscriber.follow().__next__:
            with pytest.raises(weightcast.MismatchError, match=f"has {min(setting)}="):
                pull()


def test_a_merged_adapter_is_not_filled(compat, name):
    learner, actor = randomised(LORAS["plain"]()), LORAS["plain"]()
    with (
        compat.Publisher(name, learner, adapter=True) as publisher,
        compat.Subscriber(name, actor, adapter=True) as subscriber,
    ):
        publisher.publish()
        next(loop := subscriber.follow())
        actor.merge_adapter()
        for pull in subscriber.pull, loop.__next__, subscriber.follow().__next__:
            with pytest.raises(weightcast.InvalidError, match="unmerge_adapter"):
                pull()
        actor.unmerge_adapter()
        assert subscriber.pull() == 1


@pytest.mark.parametrize("architecture", [LLAMA, MIXTRAL])
def test_a_model_that_gains_adapters_is_no_longer_filled(compat, name, architecture):
    """The layers under them have new names, and must not be passed over."""
    actor = tiny(architecture, seed=1)
    with (
        compat.Publisher(name, tiny(architecture)) as publisher,
        compat.Subscriber(name, actor) as subscriber,
    ):
        subscriber.pull(at_least=publisher.publish())
        with_lora(actor)
        with pytest.raises(weightcast.MismatchError, match="q_proj"):
            subscriber.pull(at_least=publisher.publish())


def test_a_release_of_peft_without_its_wrappers_is_refused(compat, name, monkeypatch):
    model = LORAS["plain"]()
    monkeypatch.delattr("peft.utils.other.AuxiliaryTrainingWrapper")
    compat._releases.peft_wrappers.cache_clear()
    with pytest.raises(weightcast.UnavailableError, match="supports the interfaces of PEFT"):
        compat.Publisher(name, model)


@pytest.mark.parametrize("case", ["bfloat16", "dora", "experts"])
def test_a_merge_runs_on_its_device(name, tmp_path, place, case):
    places.need_pytorch_kernels()
    from weightcast.compat import transformers as compat

    model = LORAS[case]().to(place.device)
    with compat.Publisher(name, model) as publisher:
        publisher.publish()
        publisher.flush()
        assert_same(published(name)[0], saved(model.merge_and_unload(), tmp_path)[0])
