"""Each extra alone, at its lowest and at its newest versions, doing what it is for."""

import re

import pytest

from support.installs import EXTRAS, PYTHONS, ROOT, lowest

LARGE = {"cuda12", "cuda13", "nixl", "transformers"}
NEED_TORCH = {"nixl", "transformers"}
# pip has this one at hand already, and another would be gigabytes more to fetch.
TESTED_TORCH = re.search(r"^torch==.*", (ROOT / "tests/requirements-extras.txt").read_text(), re.M)[0]

COMPILE_THE_KERNEL = """
from cupy.cuda.compiler import nvrtc
from fsmkv.gpu import kernel

program = nvrtc.createProgram(kernel.source(), "kernel.cu", [], [])
nvrtc.compileProgram(program, ["-arch=sm_80"])
print(len(nvrtc.getCUBIN(program)))
"""
SCRAPE = """
import fsmkv, prometheus_client
from fsmkv.integrations.prometheus import Collector

with fsmkv.Engine() as engine:
    prometheus_client.REGISTRY.register(Collector(engine))
    print(prometheus_client.generate_latest().decode())
"""
SIGNAL = """
from fsmkv.node.signals import LayerQueue

queue = LayerQueue(path=".")
with queue.producer() as producer:
    producer.begin_step([(0, 0, 16)])
    producer.layer_done(0)
queue.unlink()
"""
MOVE_A_MODELS_CACHE = """
import fsmkv, torch, transformers
from fsmkv.integrations.transformers import offer_cache, pull_cache

model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16))
with torch.no_grad():
    cache = model(torch.tensor([[1, 2, 3]]), use_cache=True).cache
with fsmkv.Engine() as prefill, fsmkv.Engine() as decode, offer_cache(prefill, "key", model, cache) as offer:
    pull = pull_cache(decode, offer.ticket, model)
    pull.operation.wait()
    print(torch.equal(pull.rebuild().layers[1].keys, cache.layers[1].keys))
"""


def use_cuda(environment):
    """Without a GPU, this shows that CuPy loads and that the extra brings a compiler."""
    (finding,) = environment.fsmkv("doctor", "--only", "gpu")["checks"]
    assert finding["status"] == "ok" or "driver" in finding["detail"]
    assert int(environment.python(COMPILE_THE_KERNEL)) > 0


def use_metrics(environment):
    assert "fsmkv_open_operations 0.0" in environment.python(SCRAPE)


def use_mpi(environment):
    """The extra leaves the choice of an MPI library to the user, and says so."""
    environment.serve()
    environment.install("mpich")
    assert environment.fsmkv("doctor", "--only", "mpi")["checks"][0]["status"] == "ok"


def use_testing(environment):
    for example in "own_transport.py", "test_my_scheduler.py":
        (environment.folder / example).write_text((ROOT / "examples" / example).read_text())
        environment.run("pytest", example)


def use_transformers(environment):
    assert environment.python(MOVE_A_MODELS_CACHE) == "True"


USES = {
    "cuda12": use_cuda,
    "cuda13": use_cuda,
    "metrics": use_metrics,
    "mpi": use_mpi,
    "nixl": lambda environment: environment.serve("--transport", "nixl"),
    "sysv": lambda environment: environment.python(SIGNAL),
    "testing": use_testing,
    "transformers": use_transformers,
    "ucx": lambda environment: environment.serve("--transport", "ucx"),
    "ucx-cuda13": lambda environment: environment.serve("--transport", "ucx"),
}


@pytest.mark.parametrize("versions", ["lowest", "newest"])
@pytest.mark.parametrize("extra", EXTRAS, ids=lambda extra: f"large-{extra}" if extra in LARGE else extra)
def test_an_extra_works_alone(new_environment, wheel, extra, versions):
    environment = new_environment(PYTHONS[0])
    pins = lowest(EXTRAS[extra]) if versions == "lowest" else []
    if extra in NEED_TORCH and not any(pin.startswith("torch") for pin in pins):
        pins.append(TESTED_TORCH)
    environment.install(f"{wheel}[{extra}]", *pins)
    USES[extra](environment)
