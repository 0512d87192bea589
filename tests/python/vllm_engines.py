"""Starts each kind of vLLM engine on a tiny Llama, and gives them one blocking interface."""

import asyncio
import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

from support import PATIENCE
from vllm_cpu import OPTIONS

START_PATIENCE = 900  # seconds
SAMPLING = {"max_tokens": 1, "temperature": 0, "logprobs": 20}


class Probe:
    """An extension of vLLM's worker."""

    def values(self):
        """Every value in this rank's parameters, but for the zeros that pad the vocabulary."""
        parameters = self.model_runner.get_model().parameters()
        return sorted({value for p in parameters for value in p.unique().tolist()} - {0})

    def fail_next_load(self):
        """On the last rank, within a fused layer."""
        loader = self.weight_transfer_engine._loader

        def load_some(model, snapshot):
            del loader.load
            model.load_weights((k, torch.from_dlpack(snapshot[k])) for k in list(snapshot)[:2])
            raise MemoryError

        if self.rank == self.parallel_config.world_size - 1:
            loader.load = load_some


def options(ranks, channel):
    """With a channel, the engine starts from that."""
    loading = {"load_format": "weightcast", "model_loader_extra_config": {"channel": channel}}
    probing = {"worker_extension_cls": f"{__name__}.Probe", "tensor_parallel_size": ranks}
    return OPTIONS | probing | (loading if channel else {"load_format": "dummy"})


def _answer(output):
    logprobs = output.outputs[0].logprobs[0]
    return {token: entry.logprob for token, entry in logprobs.items()}, output.num_cached_tokens


class Offline:
    """`target` is for an Updater, and `finish` takes what an Updater's method returned."""

    def __init__(self, folder, options):
        from vllm import LLM

        self.target = LLM(str(folder), **options)

    def finish(self, result):
        return result

    def ask(self, prompt):
        """The next token's highest log-probabilities, and how many tokens came from the cache."""
        from vllm import SamplingParams

        return _answer(
            self.target.generate([prompt], SamplingParams(**SAMPLING), use_tqdm=False)[0]
        )

    def probe(self, method):
        return self.finish(self.target.collective_rpc(method))

    def version(self):
        return self.finish(self.target.get_weight_version())

    def close(self):
        self.target.llm_engine.engine_core.shutdown()


class Asynchronous(Offline):
    """Its event loop has a thread of its own."""

    def __init__(self, folder, options):
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        async def start():
            return AsyncLLM.from_engine_args(AsyncEngineArgs(str(folder), **options))

        self.loop = asyncio.new_event_loop()
        self.target = self.loop.run_until_complete(start())
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def finish(self, result):
        return asyncio.run_coroutine_threadsafe(result, self.loop).result(PATIENCE)

    def ask(self, prompt):
        from vllm import SamplingParams

        async def generate():
            arguments = (
                {"prompt_token_ids": prompt},
                SamplingParams(**SAMPLING),
                os.urandom(8).hex(),
            )
            return [output async for output in self.target.generate(*arguments)][-1]

        return _answer(self.finish(generate()))

    def close(self):
        async def stop():
            self.target.shutdown()

        self.finish(stop())
        self.loop.call_soon_threadsafe(self.loop.stop)


class Server:
    def __init__(self, folder, options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.target = f"http://127.0.0.1:{self._port}"
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={folder}"]
        command += ["--host=127.0.0.1", f"--port={self._port}", "--disable-uvicorn-access-log"]
        command += ["--enable-prompt-tokens-details", "--return-tokens-as-token-ids"]
        for key, value in options.items():
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            command += [f"--{key.replace('_', '-')}", *[text] * (value is not True)]
        here = Path(__file__).parent
        path = os.pathsep.join(
            map(str, [here, here.parents[1] / "bench", os.environ["PYTHONPATH"]])
        )
        variables = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": path}
        self._process = subprocess.Popen(command, env=variables, start_new_session=True)
        deadline = time.monotonic() + START_PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                self.version()
                return
            time.sleep(0.2)
        self.close()
        raise AssertionError("the server did not start")

    def call(self, verb, route, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request(verb, route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)

    def finish(self, result):
        return result

    def ask(self, prompt):
        answer = self.call("POST", "/v1/completions", prompt=prompt, **SAMPLING)
        (logprobs,) = answer["choices"][0]["logprobs"]["top_logprobs"]
        cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return {int(token.split(":")[1]): value for token, value in logprobs.items()}, cached

    def probe(self, method):
        return self.call("POST", "/collective_rpc", method=method)["results"]

    def version(self):
        return self.call("GET", "/weight_info")["weight_version"]

    def close(self):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
