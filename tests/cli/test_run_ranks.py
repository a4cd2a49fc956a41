"""`fsmkv run` with several ranks a side."""

import json
import os
import signal

import pytest

from fsmkv.trace import replay
from support import runs
from support.libraries import each
from support.runs import ENDLESS, TINY, finish, result_of, run

SMALL_POOL = ["--requests=40", "--pool-tokens=4096"]
MANNERS = ["", "--push", "--layerwise --layer-seconds 0.0002", "--push --layerwise --chunk-tokens 333"]


@pytest.fixture(scope="module")
def unsplit():
    return result_of(*TINY, *SMALL_POOL)


@pytest.mark.slow
def test_tp_4_serves_tp_2_pp_2_and_the_traces_replay(tmp_path):
    (tmp_path / "prefill-7.jsonl").touch()  # from a run with more ranks
    result = result_of(*TINY, *SMALL_POOL, "--prefill", "tp=4", "--decode", "tp=2,pp=2", "--record", tmp_path)
    assert (result["prefill"], result["decode"]) == ({"tp": 4, "pp": 1}, {"tp": 2, "pp": 2})
    assert (result["token_bytes"], result["replicas"], result["transport"]) == (512, 1, "shm")
    assert result["hit_tokens"] > 0
    traces = [f"{role}-{number}.jsonl" for role in ("decode", "prefill") for number in range(4)]
    assert sorted(os.listdir(tmp_path)) == sorted([*traces, "earlier-1"])
    replayed = replay(tmp_path)
    assert (replayed.ok, set(replayed.statuses)) == (True, {"OK"})


def test_a_hybrid_model_goes_from_stages_without_attention_to_ranks_that_deal_tokens(tmp_path):
    sides = ["--model=hybrid", "--prefill=pp=3", "--decode=cp=3,interleave=2"]
    result = result_of(*sides, *SMALL_POOL, "--layerwise", "--chunk-tokens=333", "--record", tmp_path)
    assert (result["ok"], result["decode"]) == (40, {"tp": 1, "pp": 1, "cp": 3, "interleave": 2})
    replayed = replay(tmp_path)
    assert (replayed.ok, set(replayed.statuses)) == (True, {"OK"})


@pytest.mark.long
@pytest.mark.parametrize("transport", ["shm", "tcp", *each("ucx", "nixl", "mpi")])
def test_any_context_parallelism_serves_any_other(transport):
    sides = ["--model=hybrid", "--prefill=cp=2,interleave=16", "--decode=cp=3"]
    assert result_of(*sides, *SMALL_POOL, "--push", f"--transport={transport}")["ok"] == 40


@pytest.mark.slow
def test_mla_is_pushed_layer_by_layer_from_uneven_stages_to_ranks_that_each_need_all_of_it(tmp_path):
    trace = runs.write_trace(tmp_path, (0, 600, [1, 2]), (0, 530, [1, 3]))
    sides = ["--prefill=pp=2", "--decode=tp=2"]
    result = result_of(trace, "--model=deepseek-v3", *sides, "--push", "--layerwise", "--transport=tcp")
    assert (result["hit_tokens"], result["bytes"]) == (512, 2 * 618 * 70_272)


@pytest.mark.long
@pytest.mark.parametrize("transport", ["shm", "tcp", *each("ucx", "nixl", "mpi")])
@pytest.mark.parametrize("manner", MANNERS)
def test_every_manner_works_with_many_ranks_and_finds_the_same_hits(unsplit, transport, manner):
    options = [*TINY, *SMALL_POOL, "--transport", transport, *manner.split()]
    result = result_of(*options, "--prefill=tp=2,pp=2", "--decode=pp=3")
    assert (result["transport"], result["hit_tokens"]) == (transport, unsplit["hit_tokens"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "prefill", "decode", "replicas"),
    [
        ("tiny", "tp=8,pp=2", "tp=1", 1),
        ("tiny", "tp=1", "tp=8,pp=2", 1),
        ("tiny", "tp=16", "tp=2", 1),
        ("tiny", "pp=4", "tp=16", 2),
        ("gpt2", "tp=3", "tp=4", 1),
        ("gpt2", "tp=2,pp=5", "tp=3", 1),
        ("llama3-70b", "tp=4", "tp=2,pp=3", 1),
        ("deepseek-v3", "tp=3", "tp=2,pp=2", 2),
    ],
)
def test_any_split_serves_any_other(tmp_path, model, prefill, decode, replicas):
    trace = runs.write_trace(tmp_path, (0, 600, [1, 2]), (0, 530, [1, 3]), (0, 600, [1, 2]), (0, 1, []))
    result = result_of(trace, "--model", model, "--prefill", prefill, "--decode", decode)
    assert (result["hit_tokens"], result["replicas"]) == (512 + 600, replicas)


def test_one_ranks_wrong_byte_fails_the_request_and_is_placed_in_the_whole_model(tmp_path):
    environment = runs.with_startup_code(
        tmp_path,
        "import sys\n"
        "from fsmkv.workload.contents import Contents\n"
        "write = Contents.write\n"
        "if 'prefill-1' in sys.orig_argv:\n"
        "    Contents.write = lambda self, prompt, blocks, layers, tokens: (\n"
        "        write(self, prompt, blocks, layers, tokens[:-1] if prompt.tokens == 99 else tokens))\n",
    )
    trace = runs.write_trace(tmp_path, (0, 10, []), (0, 99, []), (0, 10, []))
    done = run(trace, *TINY, "--prefill=tp=2", "--decode=pp=2", "--json", env=environment)
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["bytes"]) == (1, 2, 20 * 512)
    (failure,) = result["failures"]
    layer = {"[decode-0]": 0, "[decode-1]": 2}[failure.split()[-1]]
    assert failure.startswith(f"request 1: wrong bytes in layer {layer}, K head 4, token 98")


@pytest.mark.parametrize(
    "victim", ["decode-1", *(pytest.param(it, marks=pytest.mark.long) for it in ("prefill-0", "decode-0"))]
)
def test_any_ranks_death_ends_the_run_and_is_named(tmp_path, victim):
    with runs.started(*ENDLESS, "--prefill=tp=2", "--decode=pp=2", "--record", tmp_path) as process:
        runs.await_serving(process, tmp_path / f"{victim}.jsonl")
        ranks = runs.ranks_of(process)
        os.kill(ranks[victim], signal.SIGKILL)
        done = finish(process)
    assert done.returncode == 1
    assert json.loads(done.stdout)["error"].startswith(f"the {victim} process (pid {ranks[victim]}) died of")
    assert not any(map(runs.is_running, ranks.values()))


@pytest.mark.long
def test_a_paused_rank_ends_the_run_and_is_the_one_named(tmp_path):
    impatient = runs.with_startup_code(
        tmp_path, "from fsmkv.cli.run import plan\nplan._timeout = lambda *_: 8.0\n"
    )
    with runs.started(*ENDLESS, "--decode=tp=2", "--record", tmp_path, env=impatient) as process:
        runs.await_serving(process, tmp_path / "decode-1.jsonl")
        ranks = runs.ranks_of(process)
        os.kill(ranks["decode-1"], signal.SIGSTOP)
        done = finish(process)
    assert done.returncode == 1
    assert json.loads(done.stdout)["error"].startswith("the decode-1 process")
    assert not any(map(runs.is_running, ranks.values()))
