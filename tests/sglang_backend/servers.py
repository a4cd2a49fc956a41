"""Real SGLang servers and routers, on this machine's CPU, in a network namespace that has only loopback."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import random
import re
import secrets
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import launching
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 600
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CLONE_NEWNET = 0x40000000
_SITE = Path(__file__).with_name("site")
_ADMIN_KEY = secrets.token_hex()  # SGLang pauses only for an administrator.
_HTTP = httpx.Client(
    headers={"Authorization": f"Bearer {_ADMIN_KEY}"},
    timeout=PATIENCE,
    trust_env=False,
    limits=httpx.Limits(max_keepalive_connections=0),
)
_ON_A_CPU = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "no_proxy": "*",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",  # A server that has lost a page then stops.
    "PYTHONDONTWRITEBYTECODE": "",  # Compiling SGLang anew would double each start.
}
# In bfloat16 the tokens can depend on the batch and on `tp`, even in one server.
_SMALL = """--device cpu --attention-backend torch_native --dtype float32 --host 127.0.0.1
    --max-total-tokens 4096 --context-length 1024 --max-running-requests 8 --chunked-prefill-size 64
    --mem-fraction-static 0.8 --watchdog-timeout 900 --sleep-on-idle --enable-metrics
    --grammar-backend none --disaggregation-decode-retraction-backup cpu_tensor"""
_PATIENT_ROUTER = """--prometheus-host 127.0.0.1 --disable-retries --disable-circuit-breaker
    --worker-startup-check-interval 1 --disable-health-check"""


def documented_commands():
    """The words after each `python -m` of docs/sglang.md."""
    page = (Path(__file__).parents[2] / "docs/sglang.md").read_text().replace("\\\n", "")
    return [shlex.split(found) for found in re.findall(r"^(?:\w+=\S+ )*python -m (.*)", page, re.M)]


def until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)


def prompt_of(length, seed):
    return random.Random(seed).choices(range(100, 2000), k=length)


def download(model):
    return snapshot_download(
        model, allow_patterns=["config.json", "tokenizer*", "*_config.json", "*.safetensors"]
    )


def leave_the_network():
    """For good, in this thread and in whatever it starts."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "a network namespace cannot be made")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


class Server:
    """A process group that serves HTTP. Starting does not wait for it."""

    def __init__(self, words, environment, log, *, afresh, health="/model_info"):
        self._launch, self._afresh, self._health = (words, environment, log), afresh, health
        self.log, self.url = log, f"http://127.0.0.1:{_last(words, '--port')}"
        self.bootstrap_port = int(_last(words, "--disaggregation-bootstrap-port") or 8998)
        self._warms_up = words[0] == "sglang.launch_server" and "--skip-server-warmup" not in words
        self.start()

    def start(self):
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(
            target=launching.launch, args=self._launch, kwargs={"afresh": self._afresh}
        )
        self._process.start()

    def ready(self):
        until(self.is_up, self.log.stem)
        return self

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        if self._process.pid:
            self.send(signal.SIGKILL)
            self._process.kill()  # in case it has yet to make its group
            self._process.join()
            self._process = multiprocessing.Process()

    def post(self, path, timeout=PATIENCE, **body):
        return _HTTP.post(self.url + path, json=body, timeout=timeout)

    def generate(self, prompt, tokens=8, **body):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return self.post("/generate", input_ids=prompt, sampling_params=sampling, **body)

    def tokens(self, prompt, tokens=8):
        reply = self.generate(prompt, tokens)
        assert reply.is_success, reply.text
        return reply.json()["output_ids"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(_HTTP.get(f"{self.url}/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def load(self):
        """The scheduler's own counts, of its first data-parallel rank."""
        return _HTTP.get(f"{self.url}/v1/loads").json()["loads"][0]

    def is_up(self):
        assert self._process.is_alive(), self.log.read_text()[-6000:]
        if self._warms_up and "ready to roll" not in self.log.read_text():
            return False
        with contextlib.suppress(httpx.TransportError):
            return _HTTP.get(self.url + self._health).is_success


def _last(words, flag):
    return next((value for name, value in reversed(list(itertools.pairwise(words))) if name == flag), None)


class Fleet(contextlib.ExitStack):
    """Its servers log into `folder`, and end with it."""

    _ports = itertools.count(20000)  # The namespace has nothing else.

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    @staticmethod
    def prepare(folder):
        """Once, before the first fleet."""
        leave_the_network()
        package = folder / "fsmkv_stand_ins-0.dist-info"
        package.mkdir()
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: fsmkv-stand-ins\nVersion: 0\n")
        (package / "entry_points.txt").write_text("[sglang.srt.plugins]\nstand_ins = cpu_kernels:install\n")
        os.environ |= _ON_A_CPU | {"PYTHONPATH": f"{_SITE}:{folder}", "SGLANG_CACHE_DIR": str(folder)}
        sys.path.append(str(folder))
        multiprocessing.set_forkserver_preload(["zygote"])

    def serve(self, name, model, flags="", *, role=None, backend="fsmkv", stand_ins="", **environment):
        """A fork of one import, without a tokenizer."""
        words = ["sglang.launch_server", "--model-path", model, "--skip-tokenizer-init"]
        if role:
            words += ["--disaggregation-mode", role, "--disaggregation-transfer-backend", backend]
        for flag in "--port", "--disaggregation-bootstrap-port", "--nccl-port":
            words += [flag, str(next(self._ports))]
        words += f"{_SMALL} --skip-server-warmup --admin-api-key {_ADMIN_KEY} {flags}".split()
        if "2" in (_last(words, "--tp-size"), _last(words, "--pp-size")):
            environment["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
        return self._start(name, words, environment | {"STAND_INS": stand_ins}, afresh=False)

    def serve_as_documented(self, role, model):
        """Started as a user would, with the flags that a CPU needs."""
        words = next(each for each in documented_commands() if role == _last(each, "--disaggregation-mode"))
        return self._start(role, [*words, *_SMALL.split(), "--model-path", model], {}, afresh=True)

    def route(self, prefill, decode):
        """The documented router. Without retries, a test sees every failure."""
        words = next(each for each in documented_commands() if each[0].startswith("sglang_router"))
        words[words.index("--prefill") + 1 : words.index("--prefill") + 3] = (
            prefill.ready().url,
            str(prefill.bootstrap_port),
        )
        words[words.index("--decode") + 1] = decode.ready().url
        words += [*_PATIENT_ROUTER.split(), "--port", str(next(self._ports))]
        words += ["--prometheus-port", str(next(self._ports))]
        name = f"router-{prefill.log.stem}-{decode.log.stem}"
        router = self._start(name, words, {}, afresh=True, health="/readiness")
        until(lambda: prefill.is_up() and decode.is_up() and router.is_up(), name)
        return router

    def _start(self, name, words, environment, **how):
        server = Server(words, environment, self.folder / f"{name}.log", **how)
        self.callback(server.kill)
        return server


def assert_freed(*servers, flushes=True):
    """SGLang flushes only when no request is left in any queue, and counts its pages whenever it is idle."""
    for server in servers:
        if flushes:
            until(lambda it=server: it.post("/flush_cache").is_success, f"{server.log.stem} to be idle", 60)
        until(lambda it=server: it.load()["num_used_tokens"] == 0, "its pages", 60)
        assert "leak" not in server.ready().log.read_text()
