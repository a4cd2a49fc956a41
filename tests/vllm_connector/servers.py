"""Real vLLM servers and routers, on this machine's CPU and on loopback."""

import contextlib
import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

MODEL = "distilbert/distilgpt2"  # its 12 heads can be split over two ranks
PATIENCE = 900
_HTTP = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # set at all, it lets data-parallel ranks share a NUMA node
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # compiling vLLM anew would double each server's start
    "PYTHONPYCACHEPREFIX": str(Path(sys.prefix, "bytecode")),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
# In bfloat16 the tokens can depend on the batch and on `tp`, even in one server.
_SMALL = (
    *("--host", "127.0.0.1", "--dtype", "float32", "--enforce-eager"),
    *("--kv-cache-memory-bytes", str(2**28), "--compilation-config", '{"custom_ops": ["none"]}'),
    *("--max-num-seqs", "8", "--max-num-batched-tokens", "256"),
)


def documented_commands():
    """Each `vllm` and `vllm-router` command of docs/integrations.md, as its words."""
    page = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "")
    return [shlex.split(found[0]) for found in re.finditer(r"^(?:vllm|curl)(?:[^'\n]|'[^']*')*", lines, re.M)]


_PORTS = iter(random.sample(range(20_000, 30_000), 1000))


def free_port():
    """Below those that the kernel hands out, or a connection could take it before its server has started."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)


class Server:
    """A process group that serves HTTP. Starting does not wait for it."""

    def __init__(self, command, port, environment, log, model):
        self._command, self._environment, self.log, self.model = command, environment, log, model
        self.url = f"http://127.0.0.1:{port}"
        self.start()

    def start(self):
        program, *arguments = self._command
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [Path(sys.executable).with_name(program), *arguments],
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ready(self):
        until(self._is_healthy, self.log.stem)
        return self

    def send(self, number):
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        self._process.wait()

    def complete(self, prompt, timeout=300, **body):
        body = {"model": self.model, "prompt": prompt, "max_tokens": 12, "temperature": 0} | body
        return _HTTP.post(
            f"{self.url}/v1/completions", json=body | {"return_token_ids": True}, timeout=timeout
        )

    def tokens(self, prompt, **body):
        return self.complete(prompt, **body).raise_for_status().json()["choices"][0]["token_ids"]

    def prefill(self, prompt, params=(), **body):
        """The router's first step. It gives the `kv_transfer_params` for D."""
        reply = self.complete(
            prompt, max_tokens=1, kv_transfer_params=dict(params, do_remote_decode=True), **body
        )
        return reply.raise_for_status().json()["kv_transfer_params"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(_HTTP.get(f"{self.url}/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def prompt_tokens(self, source):
        return self.metric("vllm:prompt_tokens_by_source_total", source=source)

    def _is_healthy(self):
        assert self._process.poll() is None, self.log.read_text()[-6000:]
        with contextlib.suppress(httpx.TransportError):
            return _HTTP.get(f"{self.url}/health").is_success


class Fleet(contextlib.ExitStack):
    """Its servers log into `folder`, and end with it. `plugin` is the module that has their kernels."""

    def __init__(self, folder, plugin="cpu_kernels"):
        super().__init__()
        # The servers have sessions of their own, so they would outlive a run that is told to stop.
        self.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        self.folder = folder
        package = folder / "kernels-0.dist-info"
        package.mkdir(exist_ok=True)
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: kernels\nVersion: 0\n")
        (package / "entry_points.txt").write_text(f"[vllm.general_plugins]\nkernels = {plugin}:install\n")
        here = Path(__file__).parent
        path = os.pathsep.join(map(str, [folder, here, here.parents[1]]))
        self._environment = os.environ | _ON_A_CPU | {"PYTHONPATH": path, "PROBES": str(folder)}

    def serve(self, name, transfer=None, *arguments, model=MODEL):
        """`transfer` is its `--kv-transfer-config`."""
        connector = ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
        return self._start(name, ["vllm", "serve", model, *_SMALL, *connector, *arguments], model)

    def route(self, prefill, decode):
        """The documented router. Without retries, a test sees every failure."""
        (documented, *_) = (words for words in documented_commands() if words[0] == "vllm-router")
        urls = {"http://127.0.0.1:8100": prefill.ready().url, "http://127.0.0.1:8200": decode.ready().url}
        command = [urls.get(word, word) for word in documented]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        command += ["--disable-retries", "--disable-circuit-breaker", "--worker-startup-check-interval", "1"]
        command += ["--health-check-interval-secs", "1", "--health-check-timeout-secs", "60"]
        return self._start(f"router-{prefill.log.stem}-{decode.log.stem}", command, decode.model).ready()

    def _start(self, name, command, model):
        port = free_port()
        environment = self._environment | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        server = Server(
            [*command, "--port", str(port)], port, environment, self.folder / f"{name}.log", model
        )
        self.callback(server.kill)
        return server


def documented_transfer(role, **changes):
    """The `--kv-transfer-config` with which the page starts its first server in that role."""
    configs = (json.loads(words[-1]) for words in documented_commands() if words[:2] == ["vllm", "serve"])
    return next(config for config in configs if config["kv_role"] == role) | changes


def prompt_of(length, seed):
    """Random words that repeat. The model goes on with them, which takes attention to the early ones."""
    words = random.Random(seed).sample(range(1000, 20000), 2 * length // 3 + 1)
    return (words * 2)[:length]


def assert_freed(*servers):
    until(
        lambda: not any(server.metric("vllm:kv_cache_usage_perc") for server in servers), "free blocks", 120
    )


def answers_without_prefill(router, decode, prompts):
    count = decode.prompt_tokens
    computed, loaded = count("local_compute"), count("external_kv_transfer")
    answers = [router.tokens(prompt) for prompt in prompts]
    until(lambda: count("local_compute") >= computed + len(prompts), "D's statistics", 30)
    assert count("local_compute") == computed + len(prompts), "D computes only each prompt's last token"
    assert count("external_kv_transfer") > loaded
    return answers
