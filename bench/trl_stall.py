"""Times how long TRL's trainer waits for its vLLM server to have new weights, on the CPU.

The floor is a plain publish of the same model, plus vLLM's reload of tensors that it already has.
The three take turns. After each reload, the server must hold a mark that the learner has just made.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import hosts
import vllm_server
import weightcast
from vllm_update import MARKED, WARM_UP, timed


class Reloader:
    """An extension of vLLM's worker."""

    reload_weights: Any
    model_runner: Any

    def prepare(self, file: str) -> None:
        self._own = torch.load(file)

    def reload(self, mark: str) -> None:
        self._own[MARKED][0] = float(mark)
        self.reload_weights(iter(self._own.items()))

    def mark(self) -> str:
        return f"{self.model_runner.get_model().get_parameter(MARKED)[0].item():g}"


def make_trainer(model: str, url: str, folder: str) -> Any:
    from datasets import Dataset
    from trl import GRPOConfig

    from weightcast.compat.trl import GRPOTrainer

    config = GRPOConfig(
        folder,
        model_init_kwargs={"dtype": torch.bfloat16},
        use_cpu=True,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        vllm_server_timeout=900,
    )
    prompts = Dataset.from_dict({"prompt": ["unused"]})
    return GRPOTrainer(model, lambda **_: [], config, train_dataset=prompts)


def measure(trainer: Any, folder: str, rounds: int) -> list[float]:
    """The medians of the trainer's stall, of a plain publish, and of the reload."""
    generation, tensors = trainer.vllm_generation, trainer.model.state_dict()
    client = generation.vllm_client

    def call(method: str, *arguments: str) -> Any:
        request = {"method": method, "args": arguments}
        return client._post(f"{client.base_url}/collective_rpc", json=request)["results"]

    def sync() -> None:
        generation.sync_weights()
        client._on_version(lambda: None)  # the checks before and after a generation

    def reload(mark: int) -> None:
        call("reload", str(mark))
        client.reset_prefix_cache()

    torch.save(tensors, file := f"{folder}/weights")
    call("prepare", file)
    times = []
    with generation.opened, weightcast.Publisher("plain", trainer.model) as plain:
        for turn in range(WARM_UP + rounds):
            tensors[MARKED][0] = mark = turn % 251 + 1
            stall = timed(sync)
            assert call("mark") == [str(mark)]
            times.append((stall, timed(plain.publish), timed(reload, -mark)))
            assert call("mark") == [str(-mark)]
    return [statistics.median(column) for column in zip(*times[WARM_UP:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    os.environ.update(vllm_server.ENVIRONMENT)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parent), os.environ["PYTHONPATH"]]
    )
    torch.set_num_threads(1)
    weightcast.set_threads(1)
    model = vllm_server.download(arguments.model)
    with (
        hosts.cluster(1) as [host],
        vllm_server.Server(host, model, "--worker-extension-cls=trl_stall.Reloader") as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        host.enter()
        trainer = make_trainer(model, server.url, folder)
        stall, publish, reload = measure(trainer, folder, arguments.rounds)

    print("| Median | Time |\n|---|--:|")
    print(f"| A plain publish | {publish * 1e3:.0f} ms |")
    print(f"| vLLM's reload alone | {reload * 1e3:.0f} ms |")
    print(f"| The trainer's stall | {stall * 1e3:.0f} ms |")
    print(f"\nThe stall is {stall / (publish + reload):.2f} times the publish plus the reload.")


if __name__ == "__main__":
    main()
