"""The contract, for each way in which our transports read, and what they promise beyond it."""

import errno
import os

import pytest

from fsmkv import native
from fsmkv.native import linux
from fsmkv.testing.contract import DEEP, ENDLESS_LAPS, SMALL, TransportContract, laps, large_caches
from fsmkv.testing.contract.rig import LINK
from fsmkv.transports import by_name, shm, tcp
from fsmkv.transports.nixl.connection import NixlConnection
from fsmkv.transports.tcp import MAX_LANES
from support import resident
from support.libraries import needs, needs_cma


class OurContract(TransportContract):
    reads_in_place: bool

    @pytest.fixture(autouse=True)
    def _leave_no_descriptor(self):
        before = len(os.listdir("/proc/self/fd"))
        yield
        assert len(os.listdir("/proc/self/fd")) <= before

    def test_the_source_sends_only_what_cannot_be_read_in_place(self):
        with self._ends() as ends:
            for reader in ends:
                read = reader.read(
                    (reader.peer.exposed_cache(SMALL, 1).extent(), reader.cache(SMALL, 1).extent())
                )
                assert read.needs_send != self.reads_in_place
                reader.complete(read)

    def test_a_stopped_send_that_nobody_awaits_leaves_the_connection_whole(self):
        with self._ends() as (reader, owner):
            source, target = large_caches(reader)
            abandoned = reader.ask(*laps(source, target))
            reader.copy_engine.jobs.stop(abandoned.job)
            reader.end_of(abandoned.job)
            send = owner.send(abandoned)
            owner.copy_engine.jobs.stop(send)
            assert owner.end_of(send) in (errno.ECANCELED, 0)
            reader.complete(reader.read(*laps(source, target.blank())))
            assert source.equals(target)

    @pytest.mark.parametrize("closer", [0, 1])
    def test_closing_breaks_the_other_end_and_fails_only_jobs_that_need_it(self, closer):
        with self._ends() as ends:
            read = ends[0].ask(*laps(*large_caches(ends[0])))
            ends[closer].close_connection()
            assert (ends[0].end_of(read.job) != 0) == read.needs_send
            assert ends[1 - closer].end_of(LINK) != 0

    def test_a_cache_that_was_detached_is_no_longer_read_in_place(self):
        with self._ends() as (reader, owner):
            source, target = owner.exposed_cache(SMALL, 1), reader.cache(SMALL, 1)
            reader.connection.detach(source.geometry.id)
            read = reader.read((source.extent(), target.extent()))
            assert read.needs_send
            reader.complete(read)
            assert source.equals(target)


class TestMappedMemory(OurContract):
    transport, shared_memory, reads_in_place = shm.ShmTransport, True, True


class TestPrivateMemory(OurContract):
    transport, reads_in_place = shm.ShmTransport, True

    @pytest.fixture(autouse=True)
    def _read_even_small_pieces_in_place(self, monkeypatch):
        monkeypatch.setattr(shm.ShmConnection, "_is_worth_packing", lambda *_: False)


class TestForbiddenMemory(OurContract):
    transport, reads_in_place = shm.ShmTransport, False

    @pytest.fixture(autouse=True)
    def _forbid_reading_other_processes(self, monkeypatch):
        def forbidden(*_):
            raise PermissionError(errno.EPERM, "process_vm_readv")

        monkeypatch.setattr(native, "remote_layers", forbidden)


class TestForbiddenMemoryWithNoRings(TestForbiddenMemory):
    @pytest.fixture(autouse=True)
    def _forbid_rings(self, monkeypatch):
        monkeypatch.setattr(linux, "memfd_create", resident.not_permitted)


class TestTcp(OurContract):
    transport, reads_in_place = tcp.TcpTransport, False


class TestUncheckedTcp(TestTcp):
    _checksum = False


class TestTcpToADistantPeer(TestTcp):
    @pytest.fixture(autouse=True)
    def _take_any_round_trip_as_long(self, monkeypatch):
        monkeypatch.setattr(tcp, "NEAR_SECONDS", 0.0)

    def test_it_opens_all_the_connections_that_it_may(self):
        with self._ends() as ends:
            assert [len(end.connection._lanes) for end in ends] == [MAX_LANES, MAX_LANES]


class StagedContract(OurContract):
    reads_in_place = False

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def _let_the_library_open_what_it_keeps(cls):
        with cls()._ends():
            pass


@needs("ucx")
class TestUcx(StagedContract):
    transport = by_name("ucx")


@needs("nixl")
class TestStagedNixl(StagedContract):
    transport = by_name("nixl")

    @pytest.fixture(autouse=True)
    def _stage_every_job(self, monkeypatch):
        monkeypatch.setattr(NixlConnection, "_is_worth_reading", resident.never)


@needs("nixl")
class TestDirectNixl(StagedContract):
    transport, reads_in_place = by_name("nixl"), True

    @needs_cma
    def test_the_source_sends_only_what_cannot_be_read_in_place(self):
        super().test_the_source_sends_only_what_cannot_be_read_in_place()

    @pytest.mark.parametrize("closer", [0, 1])
    def test_closing_breaks_the_other_end_and_fails_only_jobs_that_need_it(self, closer):
        """A read of NIXL's needs its own end's connection, though not the peer's."""
        if closer == 1:
            super().test_closing_breaks_the_other_end_and_fails_only_jobs_that_need_it(closer)
            return
        with self._ends() as ends:
            source, target = ends[1].exposed_cache(DEEP, 1), ends[0].cache(DEEP, 1)
            read = ends[0].ask((source.extent([0] * ENDLESS_LAPS), target.extent([0] * ENDLESS_LAPS)))
            ends[closer].close_connection()
            assert ends[0].end_of(read.job) != 0
            assert ends[1 - closer].end_of(LINK) != 0


@needs("mpi")
@pytest.mark.usefixtures("ucx_before_mpi")
class TestMpi(StagedContract):
    transport = by_name("mpi")
