"""`fsmkv run --faults` from the outside. Each of its checks is shown to fail when a breach is planted."""

import json
import os
import re
import signal
import textwrap

import pytest

from fsmkv.cli.run.messages import SoakCheck, Strike
from fsmkv.trace import replay
from support import runs
from support.runs import TINY, run

pytestmark = pytest.mark.slow

SMALL = [*TINY, "--pool-tokens=4096"]
# One kill, at request 138. The last round starts at request 144.
BRIEF = [*SMALL, "--faults=1", "--in-flight=2", "--requests=160", "--seed=2"]

PLANTER = """
import mmap, os, threading, time
import fsmkv
from fsmkv.cli.run import faults, plan
from fsmkv.cli.run.blocks import BlockPool
from fsmkv.workload.contents import Contents

faults.SETTLE_SECONDS = 1
kept = []

def wrap(owner, name):
    def install(wrapper):
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: wrapper(real, *arguments, **options))
    return install

def late_in_the_run(misdeed):
    @wrap(fsmkv.Engine, "offer")
    def offer(real, engine, key, cache, blocks, **options):
        if key == "request-150":
            misdeed(engine, cache)
        return real(engine, key, cache, blocks, **options)

def fail_offers(is_victim):
    @wrap(fsmkv.Engine, "offer")
    def offer(real, engine, key, cache, blocks, **options):
        if not is_victim(int(key.split("-")[1])):
            return real(engine, key, cache, blocks, **options)
        operation = real(engine, key, cache, blocks, ready=False)
        operation.cancel()
        return operation

def give_outcome(times):
    @wrap(fsmkv.Engine, "poll")
    def poll(real, engine):
        count = lambda it: times if (it.key, it.kind) == ("request-150", "offer") else 1
        return [it for it in real(engine) for _ in range(count(it))]
"""

# Each has the check that it breaks, a pattern for what is then said, and its code.
PLANTS = {
    "a flipped bit": (
        "bytes",
        r"request \d+: wrong bytes in layer 2",
        """
        @wrap(Contents, "write")
        def write(real, self, prompt, blocks, layers, tokens):
            real(self, prompt, blocks, layers, tokens)
            kept.append(prompt)
            if len(kept) > 50:
                self._layers[2][blocks[-1], 0, 0, 0] ^= 1
        """,
    ),
    "a second outcome": ("outcomes", "request-150 got one outcome too many", "give_outcome(times=2)"),
    "a missing outcome": (
        "outcomes",
        "the prefill process .* owes request 150",
        "plan._timeout = lambda *_: 15.0\ngive_outcome(times=0)",
    ),
    "many failures": ("success", r"only 1\d\d of 160", "fail_offers(lambda number: 20 <= number < 40)"),
    "a late failure": ("recovery", "request 150 .*CANCELLED", "fail_offers(lambda number: number == 150)"),
    "an open offer": (
        "held",
        "prefill is left with 1 operation",
        "late_in_the_run(lambda engine, cache: engine.offer('lost-0', cache['attention'], [0], keep=True))",
    ),
    "a lost block": (
        "held",
        "is left with 1 block",
        """
        @wrap(BlockPool, "__init__")
        def init(real, self, *arguments):
            real(self, *arguments)
            self.allocate(1)
        """,
    ),
    "a crash at closing": (
        "held",
        "did not close in good order: .* status 3",
        "wrap(fsmkv.Engine, '__exit__')(lambda real, engine, *_: (engine.close(), os._exit(3)))",
    ),
    "memory": ("memory", "prefill grew from", "late_in_the_run(lambda *_: kept.append(b'x' * (16 << 20)))"),
    "a descriptor": ("descriptors", r"prefill went from \d+", "late_in_the_run(lambda *_: os.dup(1))"),
    "a thread": (
        "threads",
        r"prefill went from \d+",
        "late_in_the_run(lambda *_: threading.Thread(target=time.sleep, args=[600], daemon=True).start())",
    ),
    "a segment": (
        "segments",
        r"prefill went from \d+",
        "late_in_the_run(lambda *_: kept.append(mmap.mmap(-1, 4096)))",
    ),
    "a falsified trace of a killed rank": (
        "traces",
        r"killed-1\.jsonl.*, line \d+",
        """
        @wrap(faults.Traces, "set_aside")
        def set_aside(real, self, place):
            real(self, place)
            for path in self.folder.glob("*.killed-*"):
                path.write_bytes(path.read_bytes().replace(b'"status":"OK"', b'"status":"EXPIRED"'))
        """,
    ),
    "a missing trace of a killed rank": (
        "traces",
        r"killed-1\.jsonl' cannot be read",
        """
        @wrap(faults.Traces, "set_aside")
        def set_aside(real, self, place):
            real(self, place)
            for path in self.folder.glob("*.killed-*"):
                path.unlink()
        """,
    ),
}


def planted(folder, *names):
    code = PLANTER + "".join(textwrap.dedent(PLANTS[name][2]) + "\n" for name in names)
    return runs.with_startup_code(folder, code) | {"TMPDIR": str(folder)}


@pytest.mark.timeout(600)  # for a loaded machine
@pytest.mark.not_under_sanitizers
def test_a_short_soak_holds_and_leaves_nothing(tmp_path):
    shape = "--prefill=tp=2", "--layerwise", "--in-flight=4", "--faults=4", "--seed=5"
    done = run(*SMALL, *shape, "--json", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    result = json.loads(done.stdout)
    soak = result["faults"]
    assert (soak["kills"], soak["pauses"], soak["cuts"], soak["cancels"], soak["audits"]) == (2, 2, 4, 4, 6)
    assert soak["busy_spells"] == 4
    assert list(soak["struck"]) == list(Strike)
    assert soak["struck"]["withdrawal"] > 0 < sum(soak["struck"][it] for it in Strike if "interrupt" in it)
    assert (soak["breaches"], soak["traces"], result["error"]) == ({}, None, None)
    assert 540 <= result["ok"] == soak["statuses"]["OK"] < 600 == sum(soak["statuses"].values())
    assert soak["statuses"]["KILLED"] > 0
    assert soak["replayed_events"] > 1000
    assert not list(tmp_path.iterdir())


@pytest.mark.not_under_sanitizers
def test_every_leak_is_reported_at_once_and_the_traces_are_kept(tmp_path):
    leaks = "an open offer", "memory", "a descriptor", "a thread", "a segment"
    done = run(*BRIEF, env=planted(tmp_path, *leaks))
    assert done.returncode == 1
    failed = re.findall(r"(?m)^(\w+) +FAILED: prefill ", done.stdout)
    assert failed == ["Held", "Memory", "Descriptors", "Threads", "Segments"]
    assert "Error: the check of held failed: prefill is left with 1 operation" in done.stderr
    assert replay(re.search(r"Traces +in (.+)", done.stdout)[1]).ok


def test_every_check_has_a_plant():
    assert {check for check, _, _ in PLANTS.values()} == set(SoakCheck)


@pytest.mark.long
@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_breach_fails_its_own_check_and_no_other(tmp_path, name):
    check, pattern, _ = PLANTS[name]
    done = run(*BRIEF, "--json", env=planted(tmp_path, name))
    assert done.returncode == 1, done.stdout + done.stderr
    breaches = json.loads(done.stdout)["faults"]["breaches"]
    assert list(breaches) == [check], done.stdout + done.stderr
    assert re.search(pattern, breaches[check])
    assert f"the check of {check} failed" in done.stderr


@pytest.mark.long
def test_a_recorded_run_keeps_every_life_whole_and_sets_the_last_runs_aside(tmp_path):
    for _ in range(2):
        done = run(*BRIEF, "--transport=tcp", "--push", "--record", tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Every check held." in done.stdout
    for folder in tmp_path, tmp_path / "earlier-1":
        result = replay(folder)
        assert result.ok
        lives = sorted((".killed-1" in it.name, it.ending is None, it.dropped) for it in result.processes)
        assert lives == [(False, False, 0), (False, False, 0), (True, True, 0)]


@pytest.mark.long
@pytest.mark.parametrize(
    "manner", ["--prefill=tp=2 --decode=tp=2", "--transport=tcp --push --layerwise --chunk-tokens=256"]
)
def test_the_tails_that_are_replayed_reach_back_to_the_kill(tmp_path, manner):
    code = PLANTER + textwrap.dedent("""
        from fsmkv.trace.reader import find_traces

        @wrap(faults.Traces, "set_aside")
        def set_aside(real, self, place):
            kept.extend([time.monotonic(), str(place)])
            real(self, place)

        @wrap(faults.Traces, "forget_the_killed")
        def forget_the_killed(real, self):
            for trace in find_traces([self.folder]) if kept else ():
                if trace.name != kept[1]:
                    print(trace.header.first > 0, trace.header.time < kept[0])
            kept.clear()
            real(self)
    """)
    shape = "--faults=1", "--in-flight=4", "--requests=400", "--json", *manner.split()
    done = run(*SMALL, *shape, env=runs.with_startup_code(tmp_path, code))
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(done.stdout.splitlines()[:-1]) == {"True True"}


@pytest.mark.long
def test_a_cut_just_before_the_calm_is_over_by_then(tmp_path):
    code = textwrap.dedent("""
        from fsmkv.cli.run import faults

        def rounds(options, requests):
            decode = options.places(*faults.Role)[-1]
            yield faults.Round((), 0, 100)
            for choice, start in enumerate(range(100, requests, 500)):
                cut = faults.Cut(decode, choice, faults.CutManner.SHUT_DOWN)
                yield faults.Round([faults.ScheduledFault(start + 10, cut)], start + 10, start + 500)

        faults.rounds = rounds
    """)
    done = run(
        *SMALL, "--faults=1", "--in-flight=2", "--requests=1600", env=runs.with_startup_code(tmp_path, code)
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
@pytest.mark.parametrize("requests", [400, 5000])  # the longer run has more faults to come after the cut
def test_a_short_run_does_not_pour_its_requests_into_a_cut_link(tmp_path, requests):
    code = textwrap.dedent("""
        from fsmkv.runtime import connection

        connection.LAST_WORDS_SECONDS = 1.5  # as if the machine were six times as fast
    """)
    shape = "--faults=1", "--in-flight=4", f"--requests={requests}", "--transport=tcp", "--push", "--json"
    done = run(*SMALL, *shape, env=runs.with_startup_code(tmp_path, code))
    assert done.returncode == 0, done.stderr
    assert "PEER_LOST" in json.loads(done.stdout)["faults"]["statuses"]


@pytest.mark.long
def test_a_rank_that_dies_unbidden_fails_the_run(tmp_path):
    with runs.started(*SMALL, "--faults=1", "--requests=100000", "--json", "--record", tmp_path) as process:
        runs.await_serving(process, tmp_path / "decode.jsonl")
        os.kill(runs.ranks_of(process)["decode"], signal.SIGKILL)
        done = runs.finish(process)
    assert done.returncode == 1
    assert "died of signal 9" in json.loads(done.stdout)["error"]


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_paused_rank_does_not_outlive_the_run(tmp_path, ending):
    code = (
        "import itertools\n"
        "from fsmkv.cli.run import faults\n"
        "pause = lambda options: faults.Pause(options.places(*faults.Role)[0], 600)\n"
        "faults._process_faults = lambda options, _: itertools.repeat(pause(options))\n"
        "faults._Soak._replay = lambda *_, **__: None  # as that pauses them too\n"
    )
    with runs.started(
        *BRIEF, env=runs.with_startup_code(tmp_path, code) | {"TMPDIR": str(tmp_path)}
    ) as process:

        def has_been_paused(pid):
            return "(stopped)" in runs.read_proc(pid, "status")

        runs.wait_until(lambda: any(map(has_been_paused, runs.ranks_of(process).values())))
        ranks = runs.ranks_of(process)
        process.send_signal(ending)
        runs.finish(process)
    runs.wait_until(lambda: not any(map(runs.is_running, ranks.values())))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--requests=100", "--faults 2 with --in-flight 16 needs at least 1,020 requests, not 100"),
        ("--transport=mpi", "--faults needs --device cpu, and --transport auto, shm or tcp"),
        ("--side=decode --peer=127.0.0.1:1", "goes with neither --side nor mpiexec"),
    ],
)
def test_a_run_that_cannot_have_faults_is_refused(options, cause):
    done = run(*TINY, "--faults=2", *options.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
