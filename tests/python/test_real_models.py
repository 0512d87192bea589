"""Pretrained models are trained in one process, and two independent actors follow bit for bit.

Run as a program, this file is such an actor.
"""

import contextlib
import hashlib
import subprocess
import sys

import pytest
import torch

import weightcast
from support import bits

pytestmark = pytest.mark.heavy

VERSIONS = 3


def distilgpt2(pretrained):
    from transformers import AutoConfig, AutoModelForCausalLM

    source = "distilbert/distilgpt2"
    if pretrained:
        model = AutoModelForCausalLM.from_pretrained(source)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
    return model, lambda: model(torch.arange(100, 132).view(2, 16)).logits


def resnet50(pretrained):
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=pretrained)
    return model, lambda: model(torch.linspace(-9, 9, 2 * 3 * 64 * 64).sin().view(2, 3, 64, 64))


def digest(model, run):
    model.eval()
    with torch.inference_mode():
        output = run()
    assert output.isfinite().all()
    return hashlib.sha256(bits(output).numpy()).hexdigest()


def act(build, name, copy):
    torch.set_num_threads(1)
    model, run = build(pretrained=False)
    with weightcast.Subscriber(name, model, copy=copy, timeout=600) as sub:
        for _ in range(VERSIONS):
            sub.wait()
            print(sub.pull(), digest(model, run), flush=True)


@pytest.mark.parametrize("build", [distilgpt2, resnet50])
def test_actors_reproduce_the_learners_outputs(name, build):
    with contextlib.ExitStack() as stack:
        actors = []
        for way in ("copy", "zero-copy"):
            command = [sys.executable, __file__, build.__name__, name, way]
            actors.append(
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            )
            stack.callback(actors[-1].kill)
        model, run = build(pretrained=True)
        # Checkpoints are mapped from their files, and BLAS may round by the alignment it finds.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
        pub = stack.enter_context(weightcast.Publisher(name, model))
        seen = set()
        for _ in range(VERSIONS):
            model.train().zero_grad()
            run().logsumexp(-1).mean().backward()
            optimizer.step()
            version, expected = pub.publish(), digest(model, run)
            seen.add(expected)
            assert [actor.stdout.readline() for actor in actors] == [f"{version} {expected}\n"] * 2
        assert len(seen) == VERSIONS
        assert [actor.wait() for actor in actors] == [0, 0]


if __name__ == "__main__":
    act(globals()[sys.argv[1]], sys.argv[2], sys.argv[3] == "copy")
