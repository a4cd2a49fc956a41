"""A run that uses the whole API and fails in several ways."""

import json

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


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
