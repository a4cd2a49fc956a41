"""A request's flow, and its end at every phase."""

import http.server
import json
import re
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.disaggregation import decode as scheduler
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST
from shells import Receiving, Sending, assert_nothing_is_held, bystander, paired, serve

import fsmkv
from support.contents import eventually

TOKEN_BYTES = 4 * 2 * (32 + 16) * 4
PHASES = ["paired", "claimed", "begun", "chunk"]


@pytest.fixture
def prefill(make_shell):
    return make_shell("prefill")


@pytest.fixture
def decode(make_shell):
    return make_shell("decode")


def moved(receiving):
    return receiving.transfers[0]._pages.nbytes


def brought_to(phase, prefill, decode):
    sending, receiving = paired(prefill, decode)
    eventually(lambda: all(each._pages.offered for each in receiving.transfers))
    steps = [
        receiving.allocate,
        sending.begin,
        lambda: (sending.compute(32), eventually(lambda: moved(receiving))),
    ]
    for step in steps[: PHASES.index(phase)]:
        step()
    return sending, receiving


# Flow.


def test_prefill_waits_until_decode_has_room(prefill, decode):
    sending, receiving = paired(prefill, decode, aside=True)
    serve(prefill, decode)
    assert (sending.poll(), receiving.poll()) == (KVPoll.Bootstrapping, KVPoll.WaitingForInput)
    receiving.allocate()
    sending.begin().compute()
    receiving.assert_arrived()


def test_decode_may_come_first(prefill, decode):
    receiving = Receiving(decode, prefill.address, aside=True).ask().allocate()
    serve(prefill, decode)
    Sending(prefill, receiving.room).begin().compute()
    receiving.assert_arrived()


def test_a_chunk_moves_before_the_next_is_computed(prefill, decode):
    sending, receiving = brought_to("begun", prefill, decode)
    for end in 32, 80:
        sending.compute(end)
        eventually(lambda end=end: moved(receiving) == end * TOKEN_BYTES)
        assert (sending.poll(), receiving.poll()) == (KVPoll.Transferring, KVPoll.Transferring)
    sending.compute()
    receiving.assert_arrived()


def test_only_what_decode_lacks_moves_and_is_reported(prefill, decode):
    (sender,) = serve(prefill, decode, tokens=100, cached=64).transfers
    assert sender.get_transfer_metric().transfer_total_bytes == 36 * TOKEN_BYTES


def test_a_cpus_event_is_not_waited_for(prefill, decode):
    sending, receiving = brought_to("begun", prefill, decode)
    sending.transfers[0]._next_send_wait_event = torch.get_device_module("cpu").Event()
    sending.compute()
    receiving.assert_arrived()


def test_a_room_serves_again_after_a_success(prefill, decode):
    serve(prefill, decode, room=serve(prefill, decode).room, tokens=120)
    assert_nothing_is_held(prefill, decode)
    assert decode.ranks[0].manager.engine.stats()["uncollected"] <= 1  # the last claim's


def test_a_later_stage_is_cleared_on_the_first_stages_word_without_harm(make_shell, decode):
    sending, receiving = brought_to("begun", make_shell("prefill", pp_size=2), decode)
    sending.compute()
    first, later = sending.transfers
    later.clear()  # as if decode's confirmation were still on its way to this stage
    receiving.assert_arrived()
    eventually(lambda: first.poll_pp_release() == KVPoll.Success)


def test_the_first_stage_does_not_succeed_before_a_later_one_has_been_read(make_shell, decode):
    sending, receiving = brought_to("begun", prefill := make_shell("prefill", pp_size=2), decode)
    first, later = sending.transfers
    sending.ranks, sending.transfers = prefill.ranks[:1], [first]
    sending.compute()
    eventually(lambda: moved(receiving) == 100 * TOKEN_BYTES // 2)
    assert first._pages.wait(0.1) is None
    assert first.poll_pp_release() == KVPoll.Transferring
    sending.ranks, sending.transfers, sending.sent = prefill.ranks[1:], [later], 0
    sending.compute()
    receiving.assert_arrived()
    eventually(lambda: first.poll_pp_release() == KVPoll.Success)


def test_a_later_stages_failure_reaches_the_first(make_shell, decode):
    sending, receiving = brought_to("paired", make_shell("prefill", pp_size=2), decode)
    first, later = sending.transfers
    later.abort()
    eventually(lambda: first.poll_pp_consensus() == KVPoll.Failed)
    assert "CANCELLED" in receiving.reason()


# Data parallelism.


@pytest.mark.parametrize("method", ["follow_bootstrap_room", "round_robin"])
@pytest.mark.parametrize("is_named", [False, True])
def test_decode_finds_the_group_that_has_the_request(make_shell, decode, method, is_named):
    prefill = make_shell("prefill", tp_size=4, attn_dp_size=2, load_balance_method=method)
    for group in 0, 1:
        room = 1000 + (group if method == "follow_bootstrap_room" and not is_named else 1 - group)
        receiving = Receiving(decode, prefill.address, room).ask(group if is_named else None)
        sending = Sending(prefill, room, group=group, req_has_disagg_prefill_dp_rank=is_named)
        receiving.allocate()
        sending.begin().compute()
        receiving.assert_arrived()
        sending.reaches(KVPoll.Success)
    assert_nothing_is_held(prefill, decode)


def test_each_of_decodes_groups_is_served_by_each_of_prefills(make_shell):
    prefill, decode = (make_shell(mode, tp_size=4, attn_dp_size=2) for mode in ("prefill", "decode"))
    for room, (source, destination) in enumerate([(0, 0), (1, 0), (0, 1), (1, 1)], 1000):
        receiving = Receiving(decode, prefill.address, room, group=destination).ask().allocate()
        Sending(prefill, room, group=source).begin().compute()
        receiving.assert_arrived()


def test_a_request_in_the_wrong_group_or_for_none_is_refused(make_shell, decode):
    prefill = make_shell("prefill", tp_size=2, attn_dp_size=2, load_balance_method="follow_bootstrap_room")
    assert "its room belongs to rank 1: set SGLANG_" in Sending(prefill, room=1001, group=0).reason()
    assert "rank 2, but prefill has 2" in Receiving(decode, prefill.address).ask(2).reason()


def test_an_abort_during_the_search_reaches_the_group(make_shell, decode):
    prefill = make_shell("prefill", tp_size=2, attn_dp_size=2, load_balance_method="round_robin")
    receiving = Receiving(decode, prefill.address).ask()
    sending = Sending(prefill, receiving.room, group=1)
    receiving.abort()
    assert re.match("fsmkv (CANCELLED|DECLINED)", sending.reason())
    assert_nothing_is_held(prefill, decode)


# Aborts.


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("aborter", ["prefill", "decode"])
def test_an_abort_at_any_phase_ends_both_sides_and_no_other_request(
    make_shell, monkeypatch, aborter, transport
):
    monkeypatch.setenv("FSMKV_OPTIONS", json.dumps({"transport": transport}))
    prefill, decode = make_shell("prefill", tp_size=2), make_shell("decode", tp_size=2)
    for phase in PHASES:
        with bystander(prefill, decode):
            sending, receiving = brought_to(phase, prefill, decode)
            own, other = (sending, receiving) if aborter == "prefill" else (receiving, sending)
            own.abort()
            eventually(
                lambda senders=sending.transfers: all(each.poll() == KVPoll.Failed for each in senders)
            )
            assert all(each.failed_by_requested_abort() for each in sending.transfers)
            assert own.reason() == ABORT_REASON_REQUEST
            assert "fsmkv CANCELLED" in other.reason()
    assert_nothing_is_held(prefill, decode)


def test_decode_may_abort_before_it_knows_prefills_ranks(prefill, decode):
    sending = Sending(prefill)
    receiving = Receiving(decode, prefill.address, sending.room)
    receiving.abort()
    assert receiving.poll() == KVPoll.Failed
    assert "fsmkv DECLINED" in sending.reason()


def test_a_request_that_one_side_aborted_fails_when_it_comes_to_the_other(prefill, decode):
    sending = Sending(prefill)
    sending.abort()
    assert "fsmkv CANCELLED" in Receiving(decode, prefill.address, sending.room).ask().reason()
    receiving = Receiving(decode, prefill.address).ask().allocate()
    receiving.abort()
    assert "fsmkv DECLINED" in Sending(prefill, receiving.room).reason()


def test_busy_threads_delay_no_abort_and_too_many_fail_only_the_retracted_request(make_shell, monkeypatch):
    monkeypatch.setattr("fsmkv.integrations.sglang.manager.MAX_BACKGROUND_CALLS", 1)
    prefill, decode, done = make_shell("prefill"), make_shell("decode"), threading.Event()
    manager = decode.ranks[0].manager
    manager.run_in_background(done.wait)
    try:
        aborted = Receiving(decode, prefill.address).ask()
        aborted.abort()
        assert "fsmkv DECLINED" in Sending(prefill, aborted.room).reason()
        retracted = Receiving(decode, prefill.address).ask().allocate()
        manager.submit_prefill_recompute(retracted.transfers[0], {})
        assert "1 calls to prefill servers are already under way" in retracted.reason()
    finally:
        done.set()
    assert eventually(lambda: manager._free_calls.acquire(blocking=False))


def test_an_abort_after_the_transfer_fails_decode_and_not_prefill(prefill, decode):
    sending, receiving = brought_to("begun", prefill, decode)
    sending.compute().reaches(KVPoll.Success).abort()
    receiving.reaches(KVPoll.Success).abort()
    assert (sending.poll(), receiving.poll()) == (KVPoll.Success, KVPoll.Failed)


def test_calls_after_a_failure_do_nothing(prefill, decode):
    sending, receiving = brought_to("begun", prefill, decode)
    receiving.abort()
    sending.reaches(KVPoll.Failed).compute()
    receiving.transfers[0].send_metadata(receiving.place.pages, receiving.row)
    assert receiving.reason() == ABORT_REASON_REQUEST
    assert not any(tensor.any() for tensor in decode.ranks[0].memory.tensors())


@pytest.fixture
def slow_copy(monkeypatch):
    """No pull's outcome is seen until this is set, as when a GPU is still copying."""
    has_ended, outcome = threading.Event(), fsmkv.Operation.outcome.fget

    def late(operation):
        found = outcome(operation)
        return found if has_ended.is_set() or not (found and found.kind == "pull") else None

    monkeypatch.setattr(fsmkv.Operation, "outcome", property(late))
    return has_ended


def test_an_aborted_request_has_not_failed_while_its_copy_runs(prefill, decode, slow_copy):
    _, receiving = brought_to("chunk", prefill, decode)
    receiving.abort()
    assert receiving.poll() == KVPoll.Transferring
    slow_copy.set()
    assert receiving.reason() == ABORT_REASON_REQUEST


def test_the_scheduler_keeps_the_pages_while_a_copy_runs_though_another_rank_has_failed(
    prefill, decode, slow_copy, monkeypatch
):
    sending, receiving = brought_to("chunk", prefill, decode)
    request = mock.Mock(rid="a", bootstrap_room=receiving.room, return_logprob=False, membership=None)
    entry = scheduler.DecodeRequest(request, receiving.transfers[0], metadata_buffer_index=receiving.row)
    lists = {}

    def new_list(kind, **_):
        lists[kind] = entries = []
        return mock.MagicMock(items=lambda: entries, __bool__=lambda _: bool(entries), entries=entries)

    monkeypatch.setattr(torch.distributed, "get_world_size", lambda _: 1)
    monkeypatch.setattr(scheduler, "IndexedReqList", new_list)
    monkeypatch.setattr(scheduler, "move", lambda moved, to: to.entries.extend(moved))
    monkeypatch.setattr(scheduler, "get_parallel", mock.Mock())
    retirer, host = mock.Mock(), mock.Mock(enable_decode_hicache=False)
    queue = scheduler.DecodeTransferQueue(mock.Mock(), decode.ranks[0].rows, host, retirer, mock.Mock())
    queue._clean_hicache_prefetch_resources = mock.Mock()
    queue.queue.entries.append(entry)

    queue.move_transferred_with_outcomes(
        SimpleNamespace(entries=[]), {"a": True}
    )  # The ranks say that it failed.
    queue.resolve_deferred_releases()
    assert not retirer.release.called
    assert "CANCELLED" in sending.reason()
    slow_copy.set()
    queue.resolve_deferred_releases()
    retirer.release.assert_called_once_with(request, checkpoint=False)
    assert_nothing_is_held(prefill, decode)


# Faults.


def test_a_lost_decode_fails_only_its_own_request(make_shell, prefill, decode):
    lost = make_shell("decode")
    for phase in PHASES:
        with bystander(prefill, decode):
            sending, receiving = brought_to(phase, prefill, lost)
            lost.ranks[0].manager.engine.unlink(prefill.ranks[0].manager.engine.address, force=True).wait()
            assert "fsmkv PEER_LOST" in sending.reason()
            assert not sending.transfers[0].failed_by_requested_abort()
            receiving.reason()


def test_a_restarted_prefill_fails_only_its_own_request_and_then_serves(make_shell, prefill, decode):
    _, receiving = brought_to("chunk", prefill, decode)
    with bystander(make_shell("prefill"), decode):
        prefill.close()
        assert receiving.reason().startswith("fsmkv ")
    serve(make_shell("prefill", tp_size=2, disaggregation_bootstrap_port=prefill.port), decode)


def test_a_request_that_never_reached_a_lost_prefill_does_not_wait_for_it(prefill, decode):
    receiving = Receiving(decode, prefill.address).ask().allocate()
    prefill.directory.close()  # The ranks stay, so the pull by itself would wait.
    assert "fsmkv PEER_LOST: the prefill server has gone" in receiving.reason()


def test_a_rank_that_registers_twice_fails_no_request(prefill, decode, monkeypatch):
    receiving = Receiving(decode, prefill.address).ask().allocate()
    enter, entered = prefill.directory._enter, threading.Event()
    monkeypatch.setattr(prefill.directory, "_enter", lambda *entry: (enter(*entry), entered.set()))
    monkeypatch.setattr("fsmkv.integrations.sglang.server.directory_address", lambda: prefill.address)
    prefill.ranks[0].manager.register_to_bootstrap()
    eventually(entered.is_set)
    assert receiving.transfers[0]._lookup._pull.wait(0.1) is None
    Sending(prefill, receiving.room).begin().compute()
    receiving.assert_arrived()


def test_a_room_that_is_in_use_is_refused_without_harm(prefill, decode):
    sending, receiving = brought_to("begun", prefill, decode)
    assert "is still open" in Sending(prefill, sending.room).reason()
    assert "is still open" in Receiving(decode, prefill.address, sending.room).ask().reason()
    sending.compute()
    receiving.assert_arrived()


@pytest.mark.parametrize(
    ("tokens", "words"), [(96, "has 96 tokens, and decode's has more"), (113, "INVALID")]
)
def test_another_prompt_in_the_room_is_not_taken_for_this_one(prefill, decode, tokens, words):
    receiving = Receiving(decode, prefill.address, tokens=100).ask().allocate()
    Sending(prefill, receiving.room, tokens).begin().compute()
    assert words in receiving.reason()


def test_first_token_data_that_does_not_fit_fails_the_request(make_shell, decode):
    sending, receiving = brought_to("begun", prefill := make_shell("prefill", hidden_size=128), decode)
    prefill.ranks[0].rows.output_hidden_states.fill_(1)
    sending.compute()
    assert "does not fit decode's buffers" in receiving.reason()


def test_a_page_that_does_not_exist_fails_the_request_and_not_the_scheduler(prefill, decode):
    sending, receiving = brought_to("begun", prefill, decode)
    sending.transfers[0].send([10**6])
    assert "1000000" in sending.reason().replace(",", "")
    assert "CANCELLED" in receiving.reason()


def test_a_side_that_is_left_alone_gives_up_after_sglangs_timeouts(make_shell, monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", "1")
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", "1")
    prefill, decode = make_shell("prefill"), make_shell("decode")
    sending, receiving = Sending(prefill), Receiving(decode, prefill.address).ask().allocate()
    assert "decode did not make room for the request within 1 s" in sending.reason()
    assert "fsmkv TIMEOUT" in receiving.reason()


def test_a_prefill_that_will_not_compute_a_retracted_request_fails_it(make_shell, decode):
    class Busy(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(
                503, f"{self.path} {json.loads(self.rfile.read(int(self.headers['Content-Length'])))}"
            )

    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        prefill = make_shell("prefill", port=server.server_port)
        receiving = Receiving(decode, prefill.address).ask().allocate()
        decode.ranks[0].manager.submit_prefill_recompute(receiving.transfers[0], {"rid": "a"})
        server.handle_request()
    assert "status 503" in receiving.reason()
    assert "/generate {'rid': 'a'}" in receiving.reason()
