"""A run that uses the whole API and fails in several ways."""

import json
from contextlib import ExitStack

import attrs

import fsmkv
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of

AUX = b"the first token"
SECRET = "correct horse battery staple"


def record_varied_run(folder, transport="tcp", transfers=3, **options):
    options |= {"transport": transport, "secret": SECRET}
    with (
        fsmkv.Engine(record=folder / "prefill.jsonl", **options) as prefill,
        fsmkv.Engine(record=folder / "decode.jsonl", **options) as decode,
    ):
        source, target = prefill.allocate(LAYOUT, 8), decode.allocate(LAYOUT, 8, order="NHD")
        outcome_of(decode.link(prefill.address, timeout=PATIENCE))
        prefill.offer("left open", source, [7], ready=False, aux=AUX)
        left_open = decode.pull(prefill.address, "left open", target, [7])
        eventually(lambda: left_open.state == "MATCHED")
        prefill.refuse("refused")
        decode.decline(prefill.address, "declined")
        for number in range(transfers):
            offer = prefill.offer(f"plain {number}", source, [0, 1], end=20, aux=AUX)
            assert outcome_of(decode.pull(prefill.address, offer.key, target, [2, 3])).aux == AUX
            outcome_of(offer)
        push = prefill.push(decode.address, "layered", source, [0], ready=False)
        expect = decode.expect("layered", target, [0])
        push.ready(layers=2)
        push.ready(aux=AUX)
        for operation in (
            expect,
            push,
            decode.copy("copied", target, [2], target, [1]),
            decode.pull(prefill.address, "refused", target, [4]),
            decode.pull(prefill.address, "never offered", target, [5], timeout=0.05),
            prefill.offer("declined", source, [0]),
        ):
            outcome_of(operation)
        outcome_of(decode.unlink(prefill.address, force=True))
        eventually(lambda: prefill.stats()["open"] == 0)
    return folder


def record_run_with_turns(folder, transport):
    """Each key is named for what becomes of it. Nothing has an `aux`."""
    with ExitStack() as stack:
        prefill, first, second = (
            stack.enter_context(fsmkv.Engine(record=folder / f"{name}.jsonl", transport=transport))
            for name in ("prefill", "first", "second")
        )
        caches = {engine: engine.allocate(LAYOUT, 4) for engine in (prefill, first, second)}

        def offer(key, **options):
            return prefill.offer(key, caches[prefill], [0], **options)

        def pull(engine, key, source=prefill.address, **options):
            return engine.pull(source, key, caches[engine], [0], **options)

        def matched(operation):
            eventually(lambda: operation.offered)
            return operation

        def finish(*operations):
            for operation in operations:
                outcome_of(operation)

        finish(offer("shared", receivers=2), pull(first, "shared"), pull(second, "shared"))

        offered = offer("one declines", receivers=2)
        first.decline(prefill.address, offered.key)
        finish(pull(second, offered.key), offered)

        offered = offer("one fails", receivers=2)
        matched(failing := pull(first, offered.key, ready=False)).cancel()
        finish(failing, pull(second, offered.key), offered)

        offered = offer("withdrawn")
        matched(withdrawn := pull(first, offered.key, ready=False)).withdraw()
        finish(withdrawn, pull(second, offered.key), offered)

        finish(pull(first, "missed", wait=False), offer("expired", lease=0.1))
        finish(pull(first, "stale", source=prefill.identity.replace(prefill.identity[-8:], "0" * 8)))
        finish(offer("named"), pull(first, "named", source=prefill.identity))

        growing = offer("layered", ready=False)
        reading = matched(first.pull(prefill.address, growing.key, caches[first], [0, 1, 2]))
        for block in 1, 2:
            growing.ready(blocks=[block], layers=2, end=16 * block)
            growing.ready(end=16 * block)
        growing.ready()
        finish(growing, reading)

        ranks = {first: 0, second: 1}
        groups = {engine: fsmkv.Transceiver(engine, [first.address, second.address]) for engine in ranks}
        halves = {
            engine: engine.allocate(attrs.evolve(LAYOUT, tp=2, tp_rank=ranks[engine]), 1) for engine in ranks
        }

        def pull_together(**options):
            return [
                groups[each].pull(prefill.address, "group", halves[each], [0], **options) for each in ranks
            ]

        offered = offer("group")
        pulls = [matched(each) for each in pull_together(ready=False)]
        pulls[1].withdraw()
        finish(*pulls)
        eventually(lambda: offered.state == "OFFERED")
        finish(*pull_together(), offered)
    return folder


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
