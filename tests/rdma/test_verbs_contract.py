"""The transport contract, with each end on a kernel of its own."""

import contextlib

import attrs
import pytest

from fsmkv.testing import contract
from fsmkv.testing.contract import SMALL, TransportContract
from support import resident
from support.nursery import Child
from support.rdma import ends, inside
from support.rdma.guests import on_each

# An emulated host moves a few megabytes a second. A long job still has more windows than a link holds.
SMALLER = {"LARGE": attrs.evolve(contract.LARGE, block_tokens=8), "LARGE_BLOCKS": 4, "LAPS": 4}
SMALLER["DEEP"] = attrs.evolve(contract.DEEP, block_tokens=64)
IN_THE_GUESTS = {
    "fsmkv.transports.staging.SLOT_BYTES": 256 << 10,
    "fsmkv.transports.nixl.pieces.MAX_WINDOW_BYTES": 256 << 10,
}


class BetweenGuests(TransportContract):
    name: str
    fabric = "rdma"
    reads_in_place = False

    @pytest.fixture(scope="class")
    @classmethod
    def children(cls, guests, nursery_for):
        def make(guest):
            child = Child(nursery_for(guest, cls.name))
            cleanup.callback(child.dispose)
            child.run(inside.suit_to_emulation)
            for name, value in IN_THE_GUESTS.items():
                child.run(resident.patch, name, value)
            return child

        with contextlib.ExitStack() as cleanup:
            yield on_each(guests, make)

    @pytest.fixture(autouse=True)
    def _set_the_scene(self, guests, children, monkeypatch):
        self._guests, self._children = guests, children
        for name, value in SMALLER.items():
            monkeypatch.setattr(contract, name, value)

    def _ends(self):
        return ends.joined(self.name, *self._children, self._guests[1].address)

    def test_the_bytes_take_the_fabric_that_the_route_names(self):
        with self._ends() as (reader, _):
            source, target = contract.large_caches(reader)
            before = self._guests[0].run(inside.rdma_packets)
            read = reader.read(*contract.laps(source, target))
            reader.complete(read)
            assert source.equals(target)
            packets = self._guests[0].run(inside.rdma_packets) - before
            assert read.needs_send != self.reads_in_place
            assert reader.route.partition(":")[0] == self.fabric
        least = contract.LAPS * contract.LARGE_BLOCKS * contract.LARGE.block_bytes // 4096
        assert packets >= least if self.fabric == "rdma" else packets == 0

    def test_no_descriptor_is_left_open(self):
        def use_and_count():
            with self._ends() as (reader, owner):
                reader.complete(
                    reader.read((owner.exposed_cache(SMALL, 1).extent(), reader.cache(SMALL, 1).extent()))
                )
            return [child.run(inside.count_descriptors) for child in self._children]

        assert use_and_count() == use_and_count()


class TestTcp(BetweenGuests):
    name = fabric = "tcp"


class TestUcx(BetweenGuests):
    name = "ucx"


class TestNixl(BetweenGuests):
    name, reads_in_place = "nixl", True


class TestStagedNixl(BetweenGuests):
    name = "nixl"

    @pytest.fixture(autouse=True)
    def _stage_every_job(self, children):
        for child in children:
            child.run(
                resident.patch,
                "fsmkv.transports.nixl.connection.NixlConnection._is_worth_reading",
                resident.never,
            )
