"""The transport contract, with device caches on one side or both."""

import contextlib
import threading

import pytest

from fsmkv.gpu import background
from fsmkv.gpu.sharing import _exported_here
from fsmkv.jobs import JobQueue
from fsmkv.layout.extent import Geometry
from fsmkv.runtime.cache import physical_order
from fsmkv.testing import contract
from fsmkv.testing.contract import TransportContract
from fsmkv.testing.contract.rig import End, Specimen
from fsmkv.transports import memory, mpi, nixl, shm, tcp, ucx
from support import gpus
from support.double import machine
from support.libraries import needs


class OnDevice:
    """A specimen that is judged on a copy."""

    extent = Specimen.extent

    def __init__(self, geometry, views):
        self.geometry, self._views = geometry, views

    @property
    def layers(self):
        return tuple(view.get() for view in self._views)

    def scramble(self):
        gpus.write(self._views, self._copy().scramble().layers)
        return self

    def blank(self, *value):
        gpus.write(self._views, self._copy().blank(*value).layers)
        return self

    def __getattr__(self, check):
        return getattr(self._copy(), check)

    def _copy(self):
        return Specimen(self.geometry, self.layers)


class DeviceContract(TransportContract):
    shared_memory = True  # by which `allocate` below tells a source from a target
    sources_on_device = targets_on_device = True
    reads_in_place = False

    @pytest.fixture(autouse=True)
    def _put_caches_on_the_device(self, gpu, monkeypatch):
        on_host = End._allocate

        def allocate(end, layout, blocks, order, *, shared):
            if not (self.sources_on_device if shared else self.targets_on_device):
                return on_host(end, layout, blocks, order, shared=shared)
            allocated = memory.allocate_on(0, layout, blocks, order)
            geometry = Geometry(end._new_number(), layout, blocks, physical_order(allocated.views[0]))
            end.copy_engine.add_cache(geometry.id, allocated)
            end.transport.add_cache(geometry.id)
            return OnDevice(geometry, allocated.views)

        monkeypatch.setattr(End, "_allocate", allocate)
        if not gpus.IS_REAL:
            monkeypatch.setattr(contract, "LAPS", 5)  # still longer than all the staging together

    @contextlib.contextmanager
    def _ends(self):
        with super()._ends() as ends:
            yield ends
        background.wait(self.patience)  # a receipt stays open until its cache has been unmapped

    def test_the_source_sends_only_what_cannot_be_read_in_place(self):
        with self._ends() as (reader, owner):
            source, target = owner.exposed_cache(contract.SMALL, 1), reader.cache(contract.SMALL, 1)
            read = reader.read((source.extent(), target.extent()))
            assert read.needs_send != self.reads_in_place
            reader.complete(read)


class TestIpc(DeviceContract):
    transport, reads_in_place = shm.ShmTransport, True

    @pytest.fixture(autouse=True)
    def _pass_for_two_processes(self, monkeypatch):
        """A real driver refuses a process its own handles, so there this is the route within a process."""
        if not gpus.IS_REAL:
            monkeypatch.setattr(_exported_here, "get", lambda token: None)

    @pytest.mark.skipif(gpus.IS_REAL, reason="a real GPU's large kernels cannot be held back")
    def test_a_small_job_overtakes_large_ones(self, monkeypatch):
        """A kernel cannot be stopped, so these jobs are short, and only last until they are asked to stop."""
        is_stopped, run_kernel = threading.Event(), machine.run_kernel

        def hold_if_large(device, blocks, *launch):
            if blocks > 1:
                is_stopped.wait(2 * self.patience)
            run_kernel(device, blocks, *launch)

        monkeypatch.setattr(contract, "ENDLESS_LAPS", 1)
        monkeypatch.setattr(machine, "run_kernel", hold_if_large)
        monkeypatch.setattr(JobQueue, "stop", lambda *_: is_stopped.set())
        super().test_a_small_job_overtakes_large_ones()


class TestTcp(DeviceContract):
    transport = tcp.TcpTransport


@pytest.mark.long
class TestShmFromTheHost(DeviceContract):
    transport, sources_on_device, reads_in_place = shm.ShmTransport, False, True


@pytest.mark.long
class TestShmToTheHost(DeviceContract):
    transport, targets_on_device = shm.ShmTransport, False


@pytest.mark.long
class TestTcpFromTheHost(DeviceContract):
    transport, sources_on_device = tcp.TcpTransport, False


class StagedContract(DeviceContract):
    @pytest.fixture(autouse=True, params=["in device memory", "in host memory"])
    def _stage(self, request, monkeypatch, _put_caches_on_the_device):
        """To a library, the double's device memory is host memory, which all but NIXL take just as well."""
        self.stages_on_device = request.param == "in device memory"
        self._checksum = not self.stages_on_device  # a checked link keeps to the host's slots
        if not gpus.IS_REAL:
            monkeypatch.setattr(self.transport, "takes_device_memory", lambda _: True)
            monkeypatch.setattr(nixl.pieces, "DEVICE_MEMORY", nixl.pieces.HOST_MEMORY)

    def test_the_pool_has_device_slots_if_the_library_takes_them(self):
        with self._ends() as (reader, _):
            reader.cache(contract.SMALL, 1)
            if self.stages_on_device and not reader.transport.takes_device_memory():
                pytest.skip("this build of the library is not CUDA-aware")
            assert bool(reader.transport.pool.device_memory) == self.stages_on_device


@pytest.mark.long
@needs("ucx")
class TestUcx(StagedContract):
    transport = ucx.UcxTransport


@pytest.mark.long
@needs("nixl")
class TestNixl(StagedContract):
    transport = nixl.NixlTransport


@pytest.mark.long
@needs("nixl")
class TestDirectNixl(DeviceContract):
    transport, reads_in_place = nixl.DirectNixlTransport, True

    @pytest.fixture(autouse=True)
    def _pass_for_host_memory(self, monkeypatch):
        if not gpus.IS_REAL:
            monkeypatch.setattr(nixl.pieces, "DEVICE_MEMORY", nixl.pieces.HOST_MEMORY)


@pytest.mark.long
@needs("mpi")
@pytest.mark.usefixtures("ucx_before_mpi")
class TestMpi(StagedContract):
    transport = mpi.MpiTransport
