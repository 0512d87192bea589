"""The programs in docs/examples do what they say."""

import hashlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import weightcast
from offline import run, run_offline

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
C_ACTOR = Path(weightcast._native.__file__).parents[2] / "tests" / "examples" / "example_actor"


def example(file, *arguments):
    return [sys.executable, str(EXAMPLES / file), *arguments]


def figures(output):
    """The version and the figure on each line that has them."""
    found = re.findall(r"version (\d+)\D+?(-?[\d.]+)", output)
    return [(int(version), float(figure)) for version, figure in found]


@pytest.mark.heavy
def test_two_actors_and_a_learner_solve_cartpole():
    output = run(example("cartpole.py"))
    scores = [score for _, score in figures(output)]
    assert scores[0] < 50 and scores[-1] >= 475
    assert output.endswith("\nsolved\n")


@pytest.mark.heavy
def test_a_stable_baselines_agent_arrives_as_one_version():
    lines = run(example("sb3_actors.py")).splitlines()
    learner = [line.replace("learner", "actor") for line in lines[::3]]
    assert lines[1::3] == lines[2::3] == learner
    for column in zip(*(re.findall(r"-?\d+\.\d+", line) for line in learner), strict=True):
        assert len(set(column)) == 20


@pytest.mark.heavy
def test_flax_actors_learn_without_compiling_again_or_holding_a_slot():
    output = run(example("flax_cartpole.py"))
    scores = [score for _, score in figures(output)]
    assert scores[0] < 50 and scores[-1] >= 150
    (compiled,) = set(re.findall(r"compiled (\d+)", output))
    assert int(compiled) >= 2
    assert output.endswith("\nslot_wait_ns 0\n")


@pytest.mark.heavy
def test_a_league_plays_kept_versions():
    output = run(example("league.py"))
    pairs = re.findall(r"played \((\d+), (\d+)\)", output)
    rivals = {int(rival) for pair in pairs for rival in pair}
    assert len(pairs) == 60 and {1, 10, 20} <= rivals <= {1, 10, 20, 30, 40, 50, 60}
    assert "version 60 played" in output and "league [1, 30, 40, 50, 60]" in output
    assert int(re.search(r"version 61 wins (\d+)%", output)[1]) >= 80


def test_the_c_actor_answers_as_the_python_learner_does(name):
    if not C_ACTOR.exists():
        pytest.skip("the package is not from a build with tests")
    with subprocess.Popen([C_ACTOR, name], stdout=subprocess.PIPE, text=True) as actor:
        expected = figures(run(example("actor_learner.py", name)))
        answers = figures(actor.communicate()[0])
    assert actor.returncode == 0
    assert [version for version, _ in answers] == list(range(1, 21))
    assert dict(answers) == pytest.approx(dict(expected), abs=2e-4)
    assert answers[-1][1] == pytest.approx(1 + 2 + 3 + 4, abs=0.05)


@pytest.mark.heavy
def test_ray_workers_evaluate_what_the_ray_learner_trained():
    lines = figures(run_offline(example("ray_actors.py")))
    learner = lines[::3]
    assert [version for version, _ in learner] == [1, 2, 3, 4]
    assert lines[1::3] == lines[2::3] == learner
    assert learner[-1][1] < learner[0][1]


def check_resnet(route, *arguments):
    """The first version must have the bytes that timm loads from the same checkpoint."""
    import timm

    tensors = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict().values()
    checkpoint = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors))
    output = run(example("resnet.py", *arguments))
    reports = re.findall(rf"version (\d): actor (\d) has (\w+) by route {route}\n", output)
    assert output.startswith("weights: timm/resnet18.a1_in1k\n")
    assert [report[:2] for report in reports] == [(v, actor) for v in "1234" for actor in "01"]
    assert reports[0][2] == reports[1][2] == checkpoint.hexdigest()[:16]
    assert len({digest for *_, digest in reports}) == 4
    assert output.endswith("\nevery byte arrived\n")


@pytest.mark.heavy
def test_the_examples_resnet_computes_what_timms_does():
    import timm

    ours = runpy.run_path(str(EXAMPLES / "resnet.py"))["pretrained"]().eval()
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=1e-4)


@pytest.mark.heavy
def test_a_pretrained_resnet_reaches_two_actors_on_the_host():
    check_resnet("host", "--device", "cpu")


@pytest.mark.heavy
def test_a_pretrained_resnet_reaches_two_actors_on_a_gpu(gpu):
    check_resnet("cuda")
