"""The trainer's side of test_vllm_real_trl.py. Each public function is one rank's whole job.

Importing TRL takes many seconds, so one process imports this module and forks every rank.
"""

import contextlib
import importlib
import io
import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import trl
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, TrainerCallback
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration

import manual
import weightcast
from weightcast.compat import trl as ours

GAP = "sampling/sampling_logp_difference/mean"
PROMPTS = Dataset.from_dict({"prompt": [f"w{i} w{i + 1} w{i + 2}" for i in range(10, 42)]})
MODES = {"full": None, "merged": False, "adapter": None}  # each one's `adapter`


def arbitrary_reward(completion_ids, **_):
    """It differs within each group of completions, so there is always a gradient."""
    return list(map(float, range(len(completion_ids))))


def settings_of(job):
    """Each step changes the model so much that the version before it is far off."""
    return {
        "output_dir": job.output,
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": job.url,
        "vllm_server_timeout": 600,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "beta": 0,
        "learning_rate": 0.01,
        "adam_beta1": 0.0,  # so that every step moves every weight by the whole rate
        "adam_beta2": 0.0,
        "lr_scheduler_type": "constant",
        "max_steps": 4,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 8,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }


def make_trainer(job, mode="full", kind="GRPO", config=None, reward=arbitrary_reward, **options):
    if mode != "full":
        options.setdefault("peft_config", LoraConfig(lora_alpha=64, target_modules="all-linear"))
    return getattr(ours, f"{kind}Trainer")(
        options.pop("model", job.model),
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(**settings_of(job) | (config or {})),
        train_dataset=PROMPTS,
        **{"channel": job.channel, "adapter": MODES[mode]} | options,
    )


def before_step(trainer, step, action):
    """Steps count from 0."""

    class Callback(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == step:
                action()

    trainer.add_callback(Callback())


def gaps_of(trainer, key=GAP):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def train_and_skip_the_last_sync(trainer, **options):
    """The gap of each step. The last shows what the others would be if a sync did nothing."""
    last = trainer.args.max_steps - 1
    before_step(trainer, last, lambda: setattr(trainer, "_last_loaded_step", last))
    trainer.train(**options)
    return gaps_of(trainer)


def shard_on_the_cpu():
    """Accelerate turns FSDP on only for GPUs, though its code for FSDP2 needs none."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        initialise(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = with_fsdp
    return {"fsdp": True, "fsdp_config": {"version": 2}}


def restore_base_weights(job):
    """An adapter needs them, and an earlier job may have replaced the server's. This does what a
    restart would, but far sooner."""
    if job.rank == 0:
        post = VLLMClient(job.url, connection_timeout=600)._post
        post(f"{job.url}/collective_rpc", json={"method": "reload_weights"})
        post(f"{job.url}/update_weight_version", json={"new_version": "default"})


def subscribe_in_second_step(trainer, job):
    """A list that then holds a subscriber, with which the channel outlasts the training."""
    found = []
    before_step(trainer, 1, lambda: found.append(weightcast.Subscriber(job.channel)))
    return found


def train(job, mode, fsdp=False):
    """Returns the gaps, and the names of the channel's tensors."""
    if mode == "adapter":
        restore_base_weights(job)
    trainer = make_trainer(job, mode, config=shard_on_the_cpu() if fsdp else None)
    subscribers = subscribe_in_second_step(trainer, job)
    gaps = train_and_skip_the_last_sync(trainer)
    assert any(isinstance(p, DTensor) for p in trainer.model.parameters()) == fsdp
    assert trainer.accelerator.is_fsdp2 == fsdp
    return gaps, list(subscribers[0].tensors)


def train_with_pissa(job):
    """PiSSA changes the base weights. With a `beta`, TRL adds a second adapter as the reference."""
    restore_base_weights(job)
    lora = LoraConfig(lora_alpha=32, target_modules="all-linear", init_lora_weights="pissa")
    trainer = make_trainer(job, "adapter", config={"beta": 0.01}, peft_config=lora)
    assert list(trainer.model.peft_config) == ["default", "ref"]
    return train_and_skip_the_last_sync(trainer)


def train_briefly(trainer, job):
    """Returns the largest gap of two steps, and whether only the adapter was published."""
    trainer.args.max_steps = 2
    subscribers = subscribe_in_second_step(trainer, job)
    trainer.train()
    with subscribers[0] as subscriber:
        return max(gaps_of(trainer)), all("lora_" in name for name in subscriber.tensors)


def train_a_base_tensor_too(job):
    """The adapter alone must be refused, and by default the merged model be published."""

    def make(adapter):
        lora = LoraConfig(target_modules="all-linear")
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(job.model), lora)
        model.get_base_model().model.norm.requires_grad_()
        return make_trainer(job, model=model, adapter=adapter)

    restore_base_weights(job)
    with pytest.raises(weightcast.InvalidError, match="is trainable"):
        make(adapter=True)
    return train_briefly(make(adapter=None), job)


def train_in_turn(job):
    """Fresh trainers use one server and one channel, so each meets a later version than its own."""
    restore_base_weights(job)
    made_too_early = make_trainer(job, "adapter")
    modes = "adapter", "adapter", "full", "adapter"
    results = [train_briefly(make_trainer(job, mode), job) for mode in modes]
    for refused in made_too_early.train, lambda: make_trainer(job, "adapter", adapter=True):
        with pytest.raises(weightcast.InvalidError, match="restart it"):
            refused()
    return results


def train_at_once(job):
    """A second training is refused the channel and the server. Returns the first one's gap."""

    def train_others():
        for channel, complaint in (job.channel, "channel="), (f"{job.channel}2", "another Updater"):
            with pytest.raises(weightcast.ExistsError, match=complaint):
                make_trainer(job, channel=channel).train()

    trainer = make_trainer(job)
    before_step(trainer, 1, train_others)
    return train_briefly(trainer, job)[0]


def train_as_in_the_manual(job):
    (block,) = manual.blocks("docs/guides/trl.md", "python")
    settings = {k: v for k, v in settings_of(job).items() if "vllm" not in k} | {"max_steps": 2}
    given = {"url": job.url, "model": job.model, "reward": arbitrary_reward, "prompts": PROMPTS}
    return gaps_of(block.run(**given, settings=settings)["trainer"])


def run_the_example(job, url):
    """What it printed."""
    os.chdir(job.output)
    sys.argv = [str(manual.ROOT / "docs/examples/trl_grpo.py"), "--steps=3", f"--url={url}"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()


def train_by_rloo(job):
    """RLOO logs no gap, so this asks for the server's log-probabilities and computes it."""
    trainer = make_trainer(job, kind="RLOO")
    generation, gaps = trainer.vllm_generation, []
    generation.logprobs, generate = 0, generation.generate

    @torch.no_grad()
    def compare(**arguments):
        prompts, completions, logprobs, *_ = answer = generate(**arguments)
        differences = []
        for prompt, completion, theirs in zip(prompts, completions, logprobs, strict=True):
            logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 :]
            own = logits.log_softmax(1)[range(len(completion)), completion]
            differences.append(own - torch.tensor(theirs)[:, 0])
        gaps.append(torch.cat(differences).abs().mean().item())
        return answer

    generation.generate = compare
    train_and_skip_the_last_sync(trainer)
    return gaps


def resume(job, mode, fsdp=False):
    """The gaps after a checkpoint, when the server has weights from later than that."""
    config = shard_on_the_cpu() if fsdp else {}
    saving = {"save_strategy": "steps", "save_steps": 2}
    make_trainer(job, mode, config=config | saving).train()
    trainer = make_trainer(job, mode, config=config | {"max_steps": 5})
    checkpoint = f"{job.output}/checkpoint-2"
    return train_and_skip_the_last_sync(trainer, resume_from_checkpoint=checkpoint)[2:]


def evaluate(job, fsdp=False):
    """The gaps of evaluations before a training, within it, after it, and of changed weights."""
    config = shard_on_the_cpu() if fsdp else {}
    config |= {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make_trainer(job, config=config, eval_dataset=PROMPTS.take(4))
    trainer.evaluate()
    gaps = gaps_of(trainer, f"eval_{GAP}")
    trainer.train()
    trainer.evaluate()
    for tensor in trainer.model.state_dict().values():
        tensor.neg_() if tensor.ndim == 2 else tensor.mul_(2)
    trainer.evaluate()
    return gaps + gaps_of(trainer, f"eval_{GAP}")


def lose_the_server(job, remote):
    trainer = make_trainer(job, config={"max_steps": 5}, remote=remote)
    client = trainer.vllm_generation.vllm_client
    post = client.session.post

    def post_to_a_new_server(*arguments, **options):
        """The worst case: it has its start-up weights, and answers without an error."""
        client.session.post = post
        job.restart_server()
        client.check_server(600, retry_interval=0.2)
        return post(*arguments, **options)

    before_step(trainer, 1, job.restart_server)
    before_step(trainer, 2, lambda: setattr(client.session, "post", post_to_a_new_server))
    return train_and_skip_the_last_sync(trainer)


def lose_the_weights(job):
    """A reload from disk stands for a restart here, since it is much quicker."""
    trainer = make_trainer(job)
    generation = trainer.vllm_generation
    client, post = generation.vllm_client, generation.vllm_client.session.post

    def generate():
        return client.generate([[10, 11, 12]], temperature=0)["completion_ids"]

    def generate_and_lose(times, mishap=lambda answer: answer):
        """Each of the first requests is answered by the start-up weights."""
        losses = iter(range(times))

        def post_after_a_loss(*arguments, **options):
            if next(losses, None) is None:
                return post(*arguments, **options)
            post(f"{job.url}/collective_rpc", json={"method": "reload_weights"}).raise_for_status()
            return mishap(post(*arguments, **options))

        with mock.patch.object(client.session, "post", post_after_a_loss):
            return generate()

    def hang_up(answer):
        raise ConnectionError

    def let_another_thread_generate(answer):
        ThreadPoolExecutor().submit(generate).result()
        start_up_answers.append([answer.json()["choices"][0]["token_ids"]])
        return answer

    trainer.model.model.norm.weight.data.neg_()
    with generation.opened:
        generation.sync_weights()
        expected, start_up_answers = generate(), []
        assert generate_and_lose(2) == expected
        assert generate_and_lose(1, hang_up) == expected
        assert generate_and_lose(1, let_another_thread_generate) == expected != start_up_answers[0]
        with pytest.raises(weightcast.PeerLostError, match="lost 3 times"):
            generate_and_lose(3)


def finish(job):
    trainer = make_trainer(job, config={"max_steps": 2}, publisher_options={"dtype": "bfloat16"})
    subscribers = subscribe_in_second_step(trainer, job)
    trainer.train()
    with subscribers[0].snapshot() as last:
        for name, parameter in trainer.model.named_parameters():
            assert torch.equal(torch.from_dlpack(last[name]), parameter.bfloat16()), name
        return subscribers[0].status().learner, last.step


def fail_on_the_main_process(job):
    """No rank exits, so each can only learn of an error by being told. Returns the messages."""
    messages = []

    def fail(function, *arguments, **options):
        with pytest.raises(Exception) as raised:
            function(*arguments, **options)
        messages.append(str(raised.value))

    absent = {"vllm_server_base_url": "http://127.0.0.1:8001", "vllm_server_timeout": 0}
    fail(make_trainer, job, config=absent)
    fail(make_trainer(job, channel="no/name").train)
    fail(make_trainer(job, config={"max_completion_length": 1000}).train)
    torch.distributed.barrier()
    return messages


def fail_on_the_last_rank(job):
    """Returns the error, and on the main process the learner's state."""

    def reward(trainer_state, **arguments):
        if job.rank and trainer_state.global_step == 2:
            raise ZeroDivisionError
        return arbitrary_reward(**arguments)

    trainer = make_trainer(job, config=shard_on_the_cpu(), reward=reward)
    subscribers = subscribe_in_second_step(trainer, job)
    with pytest.raises(Exception) as raised:
        trainer.train()
    return raised.typename, None if job.rank else subscribers[0].status().learner


def refuse(job):
    for config in {"use_vllm": False}, {"vllm_mode": "colocate"}:
        with pytest.raises(weightcast.InvalidError, match='vllm_mode="server"'):
            make_trainer(job, config=config)
    restore_base_weights(job)
    for lora, complaint in [
        (None, "has none"),
        (LoraConfig(use_dora=True), "plain LoRA"),
        (LoraConfig(init_lora_weights="pissa"), "changes the base weights"),
        (LoraConfig(trainable_token_indices=[5]), "trainable_token_indices"),
        (LoraConfig(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
    ]:
        with pytest.raises(weightcast.InvalidError, match=complaint):
            make_trainer(job, adapter=True, peft_config=lora)
    with pytest.raises(weightcast.InvalidTypeError, match="not 'math'"):
        make_trainer(job, adapter="math")
    client = make_trainer(job).vllm_generation.vllm_client
    for request in client.generate, client.get_sequence_logprobs:
        with pytest.raises(weightcast.InvalidError, match="sync_weights"):
            request([[1, 2]])
    other = {"weight_transfer_config": {"backend": "nccl"}}
    with (
        mock.patch.object(VLLMClient, "get_server_info", return_value=other),
        pytest.raises(weightcast.InvalidError, match="--weight-transfer-config"),
    ):
        make_trainer(job)
    for flat in {"is_zero3": True}, {"is_zero3": False, "fsdp_version": 1}:
        with (
            mock.patch.object(
                vllm_generation, "DistributedBackend", return_value=mock.Mock(**flat)
            ),
            pytest.raises(weightcast.UnavailableError, match="use FSDP2"),
        ):
            make_trainer(job)


def refuse_other_releases(job):
    for owner, name, value, complaint in [
        (VLLMGeneration, "__init__", lambda self: None, "does not use _init_vllm"),
        (trl.RLOOTrainer, "_generate_single_turn", None, "has no method _generate_single_turn"),
    ]:
        with (
            mock.patch.object(owner, name, value),
            pytest.raises(weightcast.UnavailableError, match=f"TRL 1.21.*{complaint}"),
        ):
            importlib.reload(ours)


def leave_trl_alone(job):
    owners = VLLMClient, VLLMGeneration, vllm_generation, trl.GRPOTrainer, trl.trainer.grpo_trainer
    before = [dict(vars(owner)) for owner in owners]
    importlib.reload(ours)
    make_trainer(job)
    assert [dict(vars(owner)) for owner in owners] == before
