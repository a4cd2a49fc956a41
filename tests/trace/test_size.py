"""A trace grows with a request's blocks plus its layers, and loses nothing that replay needs."""

import json
import random

import attrs
import pytest

import fsmkv
from fsmkv.entities import events
from fsmkv.testing import Simulation
from fsmkv.trace import replay
from fsmkv.trace.format import MAX_LOOK_BACK, Entry, LineDecoder, LineEncoder, encode
from fsmkv.trace.kinds import ENGINE
from support.contents import eventually, outcome_of
from support.traces import read_lines, write_lines

KIB = 1 << 10


def layout_of(layers, **options):
    return fsmkv.Layout(layers, 2, 1, "float16", 16, **options)


def scattered(count):
    return random.Random(count).sample(range(count), count)


def record_layer_by_layer(folder, transport, way="pull"):
    """8,192 tokens, of which each of 80 layers has arrived before the next is written."""
    with (
        fsmkv.Engine(record=folder / "prefill.jsonl", transport=transport) as prefill,
        fsmkv.Engine(record=folder / "decode.jsonl", transport=transport) as decode,
    ):
        source, target = (engine.allocate(layout_of(80), 512) for engine in (prefill, decode))
        if way == "pull":
            sent = prefill.offer("k", source, scattered(512), ready=False, aux=b"token")
            received = decode.pull(prefill.address, "k", target, scattered(512))
        else:
            sent = prefill.push(decode.address, "k", source, scattered(512), ready=False, aux=b"token")
            received = decode.expect("k", target, scattered(512))
        for layers in range(1, 81):
            moved = received.nbytes
            sent.ready(layers=layers)
            eventually(lambda moved=moved: received.nbytes > moved and received.state == "MATCHED")
        sent.ready()
        assert (outcome_of(sent).ok, outcome_of(received).ok) == (True, True)
    return folder


@pytest.mark.parametrize("way", ["pull", "push"])
def test_a_request_of_8192_tokens_over_80_layers_takes_under_50_kib(tmp_path, transport, way):
    record_layer_by_layer(tmp_path, transport, way)
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 50 * KIB
    result = replay(tmp_path)
    assert (result.ok, result.paired, result.rows["pull", "copying", "copied"]) == (True, 1, 80)


def by_layers(simulation, prefill, decode, layers, blocks):
    listed = scattered(blocks)
    sent = prefill.offer("k", prefill.allocate(layout_of(layers), blocks), listed, ready=False)
    received = decode.pull(
        prefill.address, "k", decode.allocate(layout_of(layers), blocks), listed, ready=False
    )
    for count in range(1, layers + 1):
        for operation in sent, received:
            operation.ready(layers=count)
        simulation.run(0.01)
    return (sent, received), received


def by_chunks(simulation, prefill, decode, layers, blocks):
    listed = scattered(blocks)
    sent = prefill.push(decode.address, "k", prefill.allocate(layout_of(layers), blocks), [], ready=False)
    received = decode.expect("k", decode.allocate(layout_of(layers), blocks), listed)
    for first in range(0, blocks, 8):
        sent.ready(blocks=listed[first : first + 8])
        simulation.run(0.01)
    return (sent,), received


def by_named_caches(simulation, prefill, decode, layers, blocks):
    listed = dict.fromkeys(("full", "window"), scattered(blocks))
    source, target = (
        {name: it.allocate(layout_of(layers), blocks) for name in listed} for it in (prefill, decode)
    )
    sent = prefill.offer("k", source, listed, ready=False)
    received = decode.pull(prefill.address, "k", target, listed)
    for count in range(1, layers + 1):
        sent.ready(layers=count)
        simulation.run(0.01)
    return (sent,), received


def by_a_group(simulation, prefill, decode, layers, blocks):
    ranks, listed, sent = [prefill, simulation.engine()], scattered(blocks), []
    addresses = [engine.address for engine in ranks]
    for rank, engine in enumerate(ranks):
        cache = engine.allocate(attrs.evolve(layout_of(layers), tp=2, tp_rank=rank), blocks)
        sent.append(fsmkv.Transceiver(engine, addresses).offer("k", cache, listed, ready=False))
    received = decode.pull(addresses, "k", decode.allocate(layout_of(layers), blocks), listed)
    for count in range(1, layers + 1):
        for operation in sent:
            operation.ready(layers=count)
        simulation.run(0.01)
    return sent, received


@pytest.mark.parametrize("transfer", [by_layers, by_chunks, by_named_caches, by_a_group])
def test_more_blocks_cost_the_same_however_many_layers_there_are(tmp_path, transfer):
    def size(layers, blocks):
        with Simulation(seed=1) as simulation:
            unready, received = transfer(simulation, simulation.engine(), simulation.engine(), layers, blocks)
            for operation in unready:
                operation.ready()
            assert received.wait().ok
            paths = simulation.write_traces(tmp_path / f"{layers} {blocks}")
        assert replay(paths).ok
        return sum(path.stat().st_size for path in paths)

    few, many = (size(layers, 128) - size(layers, 16) for layers in (8, 32))
    assert many < 1.5 * few


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    return record_layer_by_layer(tmp_path_factory.mktemp("layered"), "tcp") / "decode.jsonl"


def last_short_grant(lines):
    return max((place for place, line in enumerate(lines) if len(line.get("but", ())) >= 10))


EDITS = {
    "Read.targets": lambda line: line | {"but": [*line["but"][:-1], line["but"][-1] - 1]},
    "do not fit": lambda line: line | {"but": [1000, 1]},
    "lines are missing": lambda line: line | {"like": 1000},
}


@pytest.mark.parametrize("words", EDITS)
def test_an_edited_short_line_diverges(layered, tmp_path, words):
    lines = read_lines(layered)
    place = last_short_grant(lines)
    lines[place] = EDITS[words](lines[place])
    write_lines(tmp_path / "edited.jsonl", lines)
    divergence = replay(tmp_path).divergence
    assert (divergence.line, words in divergence.found) == (place + 1, True)


def test_a_read_of_other_blocks_diverges(layered, tmp_path):
    lines = read_lines(layered)
    lines[1]["event"]["extents"][0]["blocks"] = "AAAA" + lines[1]["event"]["extents"][0]["blocks"][4:]
    write_lines(tmp_path / "edited.jsonl", lines)
    assert "crc32" in replay(tmp_path).divergence.found


def test_short_lines_outlast_a_writer_that_moves_every_field(layered, tmp_path):
    lines = [
        json.loads(line, object_pairs_hook=lambda it: dict(it[::-1]))
        for line in layered.read_text().splitlines()
    ]
    write_lines(tmp_path / "moved.jsonl", lines)
    result = replay(tmp_path)
    assert (result.ok, result.rows) == (True, replay(layered).rows)


def test_a_run_of_any_length_is_only_a_damaged_line(layered, tmp_path):
    (tmp_path / "edited.jsonl").write_text(layered.read_text().replace("[0,79]", "[0,10000000000000]"))
    assert "more than 1,024 layers" in replay(tmp_path).divergence.found


def test_short_lines_are_checked_and_explained_without_their_core(layered, monkeypatch):
    before = replay(layered.parent, key="k")
    monkeypatch.setattr(ENGINE, "revision", ENGINE.revision + 1)
    monkeypatch.setattr(ENGINE, "step", None)
    after = replay(layered.parent, key="k")
    assert (after.ok, len(after.notes), after.rows) == (True, 2, before.rows)
    assert [(each.states, each.waits) for each in after.stories] == [
        (s.states, s.waits) for s in before.stories
    ]


@pytest.mark.parametrize("apart", [2, MAX_LOOK_BACK, MAX_LOOK_BACK + 1])
@pytest.mark.parametrize("respell", [bytes, lambda line: json.dumps(json.loads(line)).encode()])
def test_numbers_within_text_come_back_as_they_were(apart, respell):
    texts = ["a,007]", "a,008]", "a,0]", "a,12]", f"a,{'9' * 5000}]", '{"range":[0,9]}', "é:1,\n2,"]
    encoder, decoder = LineEncoder(), LineDecoder()
    for place, text in enumerate(texts):
        for number, event in enumerate([events.ReadyCalled(2, (), False), events.JobEnded(place, text)]):
            line = encoder.encode(Entry(place * apart + number, 0.5, event, [], []))
            assert json.loads(bytes(decoder.decode(respell(line)).event)) == json.loads(encode(event))
