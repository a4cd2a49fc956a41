"""CuPy's names and the driver's, over `machine`."""

import ctypes
import functools
import itertools
import os
from types import ModuleType, SimpleNamespace

from fsmkv import native
from fsmkv.gpu import cuda
from support.double import arrays, machine
from support.double.machine import Refusal


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA_ERROR_{status}: as the double pretends")
        self.status = status


class CUDADriverError(CUDARuntimeError):
    pass


def raising(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        try:
            return function(*arguments, **keywords)
        except Refusal as refusal:
            raise CUDARuntimeError(*refusal.args) from None

    return call


class Runtime:
    """`cupy.cuda.runtime`"""

    streamNonBlocking, eventBlockingSync, eventDisableTiming = 1, 1, 2
    memcpyHostToDevice, memcpyDefault = 1, 4

    def getDeviceCount():
        return machine.DEVICES

    def getDevice():
        return machine.contexts()[-1] if machine.contexts() else 0

    def setDevice(device):
        machine.contexts()[-1:] = [device]

    def deviceGetPCIBusId(device):
        return f"0000:{device:02X}:00.0"

    def deviceGetByPCIBusId(pci_bus_id):
        return int(pci_bus_id.split(":")[1], 16)

    def getDeviceProperties(device):
        return {"name": b"The double"}

    def driverGetVersion():
        return 0

    def deviceSynchronize():
        for stream in list(machine.streams.values()):
            machine.wait(stream.mark())

    def deviceCanAccessPeer(device, peerDevice):
        return int(machine.has_peer_access)

    def deviceEnablePeerAccess(peerDevice):
        machine.peers.add((machine.current_device(), peerDevice))

    def memGetInfo():
        machine.current_device()
        return machine.DEVICE_BYTES, machine.DEVICE_BYTES

    def malloc(size):
        return machine.allocate(size, machine.current_device())

    def hostAlloc(size, flags):
        machine.current_device()
        return machine.allocate(size, None)

    def hostRegister(ptr, size, flags):
        machine.current_device()
        machine.allocations[ptr] = machine.Allocation(range(ptr, ptr + size), None)

    free = freeHost = hostUnregister = lambda ptr: machine.free(ptr)

    def pointerGetAttributes(ptr):
        return SimpleNamespace(devicePointer=ptr if machine.reaches(machine.current_device(), ptr) else 0)

    def ipcGetMemHandle(devPtr):
        machine.current_device()
        if not (name := machine.allocations[devPtr].name):
            raise Refusal(machine.INVALID_VALUE)
        return name.encode().ljust(cuda.HANDLE_BYTES)

    def memsetAsync(ptr, value, size, stream):
        machine.stream(stream).enqueue(lambda: ctypes.memset(ptr, value, size))

    def memcpyAsync(dst, src, size, kind, stream):
        machine.stream(stream).enqueue(lambda: ctypes.memmove(dst, src, size))

    def streamCreateWithPriority(flags, priority):
        if not flags & Runtime.streamNonBlocking:
            machine.violations.append("a stream that waits for the default one")
        machine.streams[handle := machine.new_handle()] = machine.Stream(machine.current_device())
        return handle

    def streamDestroy(stream):
        machine.stream(stream)
        del machine.streams[stream]

    def streamSynchronize(stream):
        if status := machine.wait(machine.stream(stream).mark()):
            raise Refusal(status)

    def streamWaitEvent(stream, event, flags=0):
        machine.stream(stream).enqueue(functools.partial(machine.wait, machine.events[event].passed))

    def eventCreateWithFlags(flags):
        """A handle is an address, so a destroyed event's is soon given again."""
        event = SimpleNamespace(device=machine.current_device(), flags=flags, passed=None)
        return next(each for each in itertools.count(1) if machine.events.setdefault(each, event) is event)

    def eventDestroy(event):
        del machine.events[event]

    def eventRecord(event, stream):
        if machine.events[event].device != machine.stream(stream).device:
            raise Refusal(machine.INVALID_HANDLE)
        machine.events[event].passed = machine.stream(stream).mark()

    def eventElapsedTime(start, end):
        return 1000 * (machine.events[end].passed.at - machine.events[start].passed.at)

    def eventQuery(event):
        passed = machine.events[event].passed
        return machine.status or (machine.NOT_READY if passed and not passed.is_set() else 0)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr = Runtime.eventCreateWithFlags(0)

    def record(self, stream=None):
        """The double's arrays are written at once, so there is nothing on the default stream to follow."""

    def __del__(self):
        machine.events.pop(self.ptr, None)


class RawKernel:
    def __init__(self, code, name):
        assert f"void {name}(" in code

    @property
    def kernel(self):
        return raising(self._launch)

    def _launch(self, grid, block, args, stream=None):
        queue = machine.stream(stream.ptr)
        machine.launches.append(queue.device)
        queue.enqueue(lambda: machine.run_kernel(queue.device, grid[0], block[1], *args))


class Driver:
    """`libcuda.so.1`. A context's handle is its device's number plus one."""

    def cuInit(flags):
        pass

    def cuDeviceGet(device, ordinal):
        device[0] = ordinal

    def cuDevicePrimaryCtxRetain(context, device):
        context[0] = device + 1

    def cuCtxGetCurrent(context):
        context[0] = machine.contexts()[-1] + 1 if machine.contexts() else None

    def cuCtxPushCurrent_v2(context):
        machine.contexts().append(context - 1)

    def cuCtxPopCurrent_v2(context):
        context[0] = machine.contexts().pop() + 1

    def cuCtxSetCurrent(context):
        machine.contexts()[-1:] = [context - 1]

    def cuThreadExchangeStreamCaptureMode(mode):
        pass

    def cuEventSynchronize(event):
        if not machine.events[event].flags & Runtime.eventBlockingSync:
            machine.violations.append("a wait that spins")
        raise Refusal(machine.wait(machine.events[event].passed))

    def cuMemGetAddressRange_v2(start, size, address):
        machine.current_device()
        if not (allocation := machine.holding(address)):
            raise Refusal(machine.INVALID_VALUE)
        start[0], size[0] = allocation.addresses.start, len(allocation.addresses)

    def cuIpcOpenMemHandle_v2(address, handle, flags):
        """Unlike the real one, it opens its own process's handles too."""
        device, path = machine.current_device(), machine.folder / bytes(handle).decode().strip()
        if not path.exists():
            raise Refusal(machine.INVALID_HANDLE)
        if not path.name.endswith(f"-{device}") and not (flags and machine.has_peer_access):
            raise Refusal(machine.NO_PEER_ACCESS)
        with open(path, "r+b") as file:
            mapping = native.Mapping(
                file.fileno(), os.fstat(file.fileno()).st_size, machine.IMPORTS_ARE_WRITABLE
            )
        address[0] = machine.add(mapping, device, is_imported=True)

    def cuIpcCloseMemHandle(address):
        del machine.allocations[address]


def _in_c(name, types):
    def call(*arguments):
        try:
            getattr(Driver, name)(*arguments)
        except Refusal as refusal:
            return refusal.args[0]
        except Exception as problem:
            machine.violations.append(f"{name} raised {problem!r}")
            return machine.INVALID_VALUE
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)


driver = SimpleNamespace(
    **{name: _in_c(name, types) for name, types in (cuda.QUICK_CALLS | cuda.SLOW_CALLS).items()}
)

_runtime = {name: raising(it) if callable(it) else it for name, it in vars(Runtime).items() if name[0] != "_"}
cupy = ModuleType("cupy")
cupy.ndarray, cupy.asarray, cupy.zeros, cupy.RawKernel = (
    arrays.ndarray,
    arrays.asarray,
    arrays.zeros,
    RawKernel,
)
cupy.arange, cupy.array_equal, cupy.__version__ = arrays.arange, arrays.array_equal, "double"
cupy.cuda = SimpleNamespace(
    runtime=SimpleNamespace(**_runtime, CUDARuntimeError=CUDARuntimeError),
    driver=SimpleNamespace(CUDADriverError=CUDADriverError),
    Event=Event,
    MemoryPointer=arrays.MemoryPointer,
    UnownedMemory=arrays.UnownedMemory,
)
