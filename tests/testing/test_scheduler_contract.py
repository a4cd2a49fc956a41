"""The ready-made test passes the example's schedulers, and finds the bugs that are planted in them."""

import json
import re
import tempfile
from pathlib import Path

import pytest

import fsmkv
from fsmkv.testing import MisuseError, Simulation
from fsmkv.testing.schedulers import SchedulerContract, stand_ins
from fsmkv.trace import replay

SOURCE = (Path(__file__).parents[2] / "examples" / "test_my_scheduler.py").read_text()
CANCEL = "        if request.key in self.operations:\n            self.operations[request.key].cancel()\n"
COMPUTE = "            request.compute(self.cache, self.blocks[key], layers=[layer])\n"
DECLARE = "            self.operations[key].ready(layers=layer + 1, last=layer + 1 == LAYOUT.layers)\n"
AT_ONCE = {"sequential = True": "sequential = False"}
ADMIT = "            hits = self.take_blocks(request, count)\n"
EARLY_PULL = re.search(r" +self.operations\[request.key\] = self.engine.pull\(.*?\)\n", SOURCE, re.S)[0]

# Each is a fault that was reported of a real server: what is found, and the changes that plant it.
BUGS = {
    "decode drops a queued request without a word": (
        r"With no fault, the offer of key 'request-\d' ended TIMEOUT",
        {CANCEL: CANCEL.replace("in self.operations", "in self.operations.keys() & self.blocks")},
    ),
    "prefill drops a queued request without a word": (
        r"With no fault, the pull of key 'request-\d' ended TIMEOUT",
        {"self.engine.refuse(request.key)": "pass", "blocks=6": "blocks=64"} | AT_ONCE,
    ),
    "each side fills up with what the other has no room for": (
        r"With no fault, the pull of key 'request-\d' ended TIMEOUT",
        AT_ONCE,
    ),
    "decode frees at an abort, while the copy goes on": (
        r"On decode, block \d is free, although the pull of key 'request-\d' has no outcome yet",
        {CANCEL: CANCEL + "            self.free += self.blocks.pop(request.key, [])\n"},
    ),
    "prefill evicts what it has not yet sent": (
        r"On prefill, block \d is free, although the offer of key 'request-0' has no outcome yet",
        {
            "del self.computing[key]": "del self.computing[key]; self.free += self.blocks.pop(key)",
            "self.blocks.pop(outcome.key)\n": "self.blocks.pop(outcome.key, [])\n",
        },
    ),
    "decode uses a read that failed": (
        r"The request with key 'request-0' was decoded from wrong bytes in layer \d.* \(block \d\)",
        {"is_loaded=outcome.ok": "is_loaded=True"},
    ),
    "a queued request lets its lease run out": (
        r"With no fault, the offer of key 'request-\d' ended EXPIRED",
        {
            EARLY_PULL: "",
            ADMIT: ADMIT + "    " + EARLY_PULL,
            "            self.queue.remove(request)\n        if": (
                "            self.queue.remove(request)\n"
                "            self.engine.decline(request.prefill, request.key)\n        if"
            ),
        },
    ),
    "prefill frees only after a success": (
        r"On prefill, block \d never came back",
        {"self.blocks.pop(outcome.key)\n": "self.blocks.pop(outcome.key) * outcome.ok\n"},
    ),
    "an abort frees a second time": (
        r"On decode, block \d was freed twice",
        {
            "elif self.generating.pop(request.key, None):": "elif request.key in self.blocks:\n"
            "            self.generating.pop(request.key, None)",
            "self.free += self.blocks.pop(key)": "self.free += self.blocks[key]",
        },
    ),
    "a whole hit never tells prefill": (
        r"With no fault, the offer of key 'request-1' ended EXPIRED",
        {
            EARLY_PULL: "",
            ADMIT: ADMIT + "            if hits < count:\n        " + EARLY_PULL,
            "            self.queue.remove(request)\n        if": (
                "            self.queue.remove(request)\n"
                "            self.engine.decline(request.prefill, request.key)\n        if"
            ),
            "blocks=6": "blocks=64",
        },
    ),
    "a partial hit shifts the data": (
        r"The request with key 'request-\d' was decoded from wrong bytes",
        {"self.blocks[request.key][hits:]": "self.blocks[request.key]"},
    ),
    "a reused block still counts as a prefix": (
        r"The request with key 'request-\d' was decoded from wrong bytes|not in list",
        {"self.prefixes.pop(block, None)": "pass"},
    ),
    "a layer is declared before it is written": (
        r"The caller wrote to block \d, in layer 0, while the offer of key 'request-0' at \S+ held it",
        {COMPUTE + DECLARE: DECLARE + COMPUTE},
    ),
    "a layer is declared while the GPU still writes it": (
        r"The caller wrote to block \d, in layer 0, while the offer|decoded from wrong bytes",
        {"layers=[layer])": "layers=[layer], wait=False)"},
    ),
    "a pull that was cancelled leaves a prefix": (
        r"The request with key 'request-1' was decoded from wrong bytes",
        {
            "self.wanted.pop(request.key, None)": "if self.wanted.pop(request.key, 0) and"
            " request.key in self.blocks: self.keep_prefix(request, self.blocks[request.key])"
        },
    ),
    "every hit is failed": (
        r"The request with key 'request-1' failed, with no fault, abort or rival",
        {ADMIT: ADMIT + "            if hits: request.fail()\n"},
    ),
    "a request that failed in the queue is forgotten": (
        r"The request with key 'request-\d' was neither served nor failed",
        {"self.start_generating(request, is_loaded=False)": "self.free += self.blocks.pop(request.key)"},
    ),
}
RARE = (
    "each side fills up with what the other has no room for",
    "a reused block still counts as a prefix",
)


@pytest.fixture(autouse=True)
def _traces_go_with_the_test(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def example(changes=None, **settings):
    source = SOURCE
    for old, new in (changes or {}).items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    exec(source, names := {"__name__": "example"})
    return type("Changed", (names["TestMySchedulers"],), settings)()


def run(contract):
    contract.test_drills()
    contract.test_random_traffic()


def require_found(bug, test):
    finding, changes = BUGS[bug]
    with pytest.raises((MisuseError, ValueError), match=finding) as caught:
        test(example(changes))

    steps, traces = caught.value.__notes__
    assert replay(traces.partition("Its traces are in ")[2]).ok
    return re.findall(r"^ +\d+\. (.*)", steps, re.M)


@pytest.mark.parametrize("bug", [pytest.param(it, marks=[pytest.mark.slow] * (it in RARE)) for it in BUGS])
def test_a_planted_bug_is_found_in_a_few_steps_with_traces(bug):
    assert len(require_found(bug, run)) <= 9


def test_hypothesis_shrinks_a_failure_to_its_cause():
    assert require_found(
        "a layer is declared before it is written", SchedulerContract.test_random_traffic
    ) == [
        "request-0 arrives, of length 16",
        "they run until all should have ended",
    ]


@pytest.mark.slow
def test_hypothesis_finds_and_shrinks_a_race():
    steps = require_found(
        "decode frees at an abort, while the copy goes on", SchedulerContract.test_random_traffic
    )
    assert len(steps) <= 6
    assert "is aborted" in steps[-1]


@pytest.mark.parametrize(
    "settings",
    [{}, {"prefill": SchedulerContract.prefill, "sequential": False}, {"decode": SchedulerContract.decode}],
    ids=["both sides", "decode alone", "prefill alone"],
)
def test_the_example_passes_against_itself_and_the_stand_ins(settings):
    example(examples=15, **settings).test_random_traffic()


@pytest.mark.parametrize("pushes", [False, True])
def test_any_kind_of_cache_can_be_tested(pushes):
    class Contract(SchedulerContract):
        examples = 15
        layout = {  # noqa: RUF012
            "attention": fsmkv.Layout(2, 1, 3, "fp8", 4),
            "compressed": fsmkv.Layout(1, 1, 1, "bfloat16", 8, kv=1, tokens_per_row=4),
            "state": fsmkv.Layout.state(1, 2, (3, 5), "float32"),
        }

    Contract.pushes = pushes
    Contract().test_random_traffic()


@pytest.mark.slow
@pytest.mark.parametrize("pushes", [False, True])
def test_the_stand_ins_pass_the_drills(pushes):
    example(prefill=SchedulerContract.prefill, decode=SchedulerContract.decode, pushes=pushes).test_drills()


def test_a_prefill_that_waits_for_its_gpu_passes():
    on_a_gpu = {COMPUTE: "            written = " + COMPUTE.lstrip().replace("])", "], wait=False)")}
    example(on_a_gpu | {"LAYOUT.layers)": "LAYOUT.layers, after=written)"}, examples=15).test_random_traffic()


def test_a_prefill_of_hundreds_of_steps_is_not_taken_for_stuck():
    class InChunks(stand_ins.Prefill):
        def add(self, request):
            self.left, self.request, self.scratch = 300, request, self._allocate(request)[""]

        def step(self):
            if getattr(self, "left", 0):
                self.request.compute(self.scratch, [0], end=1)
                self.left -= 1
                if not self.left:
                    super().add(self.request)
            super().step()

    contract = example(prefill=lambda self, engine: InChunks(engine, self.layout, pushes=False), examples=1)
    contract.test_random_traffic()


def test_a_scheduler_that_swallows_the_finding_still_fails():
    careless = {
        "is_loaded=outcome.ok": "is_loaded=True",
        "if request.generate(": "if quietly(request, ",
        "class Scheduler:": "def quietly(request, *blocks):\n    try: return request.generate(*blocks)\n"
        "    except Exception: return request.fail() or True\n\nclass Scheduler:",
    }
    with pytest.raises(MisuseError, match="was decoded from wrong bytes"):
        run(example(careless))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layout": None}, "layout must be a Layout or a dict of them, not None"),
        ({"longest_prompt": 0}, "longest_prompt must be"),
        ({"decode": lambda *_: object()}, r"decode\(\) must return an adapter, but .* lacks add\(\)"),
    ],
)
def test_a_mistake_in_the_set_up_is_named(settings, message):
    with pytest.raises(fsmkv.Error, match=message):
        run(example(**settings))


@pytest.fixture
def last_night(tmp_path):
    """The second request is called off while the first is still being served."""
    with Simulation() as simulation:
        prefill, decode = simulation.engine(), simulation.engine()
        layout = fsmkv.Layout(1, 1, 1, "uint8", 16)
        source, target = prefill.allocate(layout, 4), decode.allocate(layout, 4)
        for key, start, end in ("first", 0, 48), ("called off", 0, 60), ("a hit", 32, 40):
            offer = prefill.offer(key, source, range(4), end=end)
            if key == "called off":
                offer.cancel()
            else:
                decode.pull(prefill.address, key, target, range(4), start=start)
            simulation.run(100)
    return simulation.write_traces(tmp_path / "last night")[0].parent


def test_recorded_traffic_is_served_with_its_times_prefixes_and_aborts(last_night):
    spying = {
        "blocks=6": "blocks=32",
        ADMIT: ADMIT + "            SEEN.append((len(request.tokens), hits * BLOCK_TOKENS))\n",
        "self.wanted.pop(request.key, None)": "self.wanted.pop(request.key, SEEN.append(request.key))",
        "BLOCK_TOKENS = 4": "BLOCK_TOKENS, SEEN = 4, []",
    }
    contract = example(spying | AT_ONCE, longest_prompt=64)
    contract.serve(last_night)
    assert contract.decode.step.__globals__["SEEN"][:3] == [(48, 0), "request-1", (40, 32)]


def test_a_workload_finds_a_bug_too_and_says_if_it_cannot_fit(tmp_path):
    path = tmp_path / "requests.jsonl"
    rows = [{"timestamp": 1000 * n, "input_length": 600, "hash_ids": [0, n]} for n in (1, 2)]
    path.write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(fsmkv.Error, match="has a prompt of 600 tokens: raise longest_prompt"):
        example().serve(path)

    changes = BUGS["a partial hit shifts the data"][1] | {"blocks=6": "blocks=400"}
    with pytest.raises(MisuseError, match="key 'request-1' was decoded from wrong bytes"):
        example(changes, longest_prompt=600).serve(path)
