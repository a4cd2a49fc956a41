"""CuPy's names and the driver's, over `machine`."""

import ctypes
import fcntl
import functools
import itertools
import os
from types import ModuleType, SimpleNamespace

from fsmkv import native
from fsmkv.gpu import cuda
from support.double import arrays, machine, pieces
from support.double.machine import Refusal

CAPTURED = object()  # what an event waits for if it was recorded in a capture


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA_ERROR_{status}: as the double pretends")
        self.status = status


class CUDADriverError(CUDARuntimeError):
    pass


def raising(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        machine.calls.append((function.__name__, machine.thread_name()))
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
        if machine.events[event].passed is CAPTURED:
            machine.violations.append("a stream that was drawn into the caller's capture")
            return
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
        if (passed := machine.events[event].passed) is CAPTURED:
            return machine.CAPTURED_EVENT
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
        self._name = name

    @property
    def kernel(self):
        """A function belongs to the context in which its module was loaded."""
        machine.functions[handle := machine.new_handle()] = self._name, raising(machine.current_device)()
        return SimpleNamespace(ptr=handle)


class Driver:
    """`libcuda.so.1`. A context's handle is its device's number plus one."""

    def cuInit(flags):
        pass

    def cuDeviceGet(device, ordinal):
        device[0] = ordinal

    def cuDeviceGetUuid_v2(uuid, device):
        ctypes.memset(uuid, device + 1, 16)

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
        thread = machine.this_thread()
        thread.capture_mode, mode[0] = mode[0], thread.capture_mode

    def cuMemcpyHtoDAsync_v2(target, source, size, stream):
        ends = machine.holding(source + size - 1), machine.holding(target + size - 1)
        if not all(ends) or [end.device for end in ends] != [None, machine.current_device()]:
            machine.violations.append("an upload that is not from pinned memory to this device")
        Runtime.memcpyAsync(target, source, size, Runtime.memcpyHostToDevice, stream)

    def cuLaunchKernel(function, blocks, y, z, width, rows, depth, shared_bytes, stream, arguments, extra):
        """The argument is copied during the call, at the size that the kernel declares."""
        queue, (name, device) = machine.stream(stream), machine.functions[function]
        if device != queue.device:
            raise Refusal(machine.INVALID_HANDLE)
        if extra or not (0 < blocks < 1 << 31 and 0 < width * rows <= 1024 and y == z == depth == 1):
            raise Refusal(machine.INVALID_VALUE)
        is_carried = {"copy_carried": True, "copy_uploaded": False}[name]
        size = machine.cpu().argument_bytes(is_carried)
        argument = (ctypes.c_uint64 * (size // 8)).from_buffer_copy(ctypes.string_at(arguments[0], size))
        machine.launches.append(device)
        machine.grids.append(blocks)
        queue.enqueue(lambda: machine.run_kernel(device, blocks, rows, is_carried, argument))

    def cuStreamWriteValue32_v2(stream, address, value, flags):
        """A stream that has met a fault writes nothing more."""
        queue, word = machine.stream(stream), ctypes.c_uint32.from_address(address)
        pieces.require(machine.reaches(queue.device, address) and not (address % 4 or flags), "an odd word")
        queue.enqueue(lambda: machine.status or setattr(word, "value", value))

    def cuEventRecord(event, stream):
        Runtime.eventRecord(event, stream)

    def cuEventSynchronize(event):
        machine.current_device()
        if not machine.events[event].flags & Runtime.eventBlockingSync:
            machine.violations.append("a wait that spins")
        raise Refusal(machine.wait(machine.events[event].passed))

    def cuMemGetAddressRange_v2(start, size, address):
        machine.current_device()
        if not (allocation := machine.holding(address)):
            raise Refusal(machine.NOT_FOUND)
        start[0], size[0] = allocation.addresses.start, len(allocation.addresses)

    def cuIpcOpenMemHandle_v2(address, handle, flags):
        """Unlike the real one, it opens its own process's handles too."""
        device, path = machine.current_device(), machine.folder / bytes(handle).decode().strip()
        if not path.exists():
            raise Refusal(machine.INVALID_HANDLE)
        if not path.name.endswith(f"-{device}") and not (flags and machine.has_peer_access):
            raise Refusal(machine.NO_PEER_ACCESS)
        file = os.open(path, os.O_RDWR)
        fcntl.flock(file, fcntl.LOCK_SH)
        mapping = native.Mapping(file, os.fstat(file).st_size, machine.IMPORTS_ARE_WRITABLE)
        address[0] = machine.add(mapping, device, in_use=file)

    def cuIpcCloseMemHandle(address):
        file = machine.allocations.pop(address).in_use
        fcntl.flock(file, fcntl.LOCK_UN)
        os.close(file)

    def cuMemRetainAllocationHandle(handle, address):
        handle[0] = pieces.retain(address)

    def cuMemExportToShareableHandle(descriptor, handle, kind, flags):
        descriptor[0] = pieces.export(handle, kind, flags)

    def cuMemImportFromShareableHandle(handle, descriptor, kind):
        handle[0] = pieces.import_from(descriptor, kind)

    def cuMemAddressReserve(address, size, alignment, hint, flags):
        address[0] = pieces.reserve(size, alignment, hint, flags)

    def cuMemSetAccess(address, size, access, count):
        location_type, device, flags = ctypes.cast(access, ctypes.POINTER(ctypes.c_int))[:3]
        pieces.require((location_type, count) == (1, 1) and flags in (1, 3), "an odd grant of access")
        pieces.set_access(address, size, device, flags)

    cuMemMap, cuMemUnmap, cuMemRelease = pieces.map_at, pieces.unmap, pieces.release
    cuMemAddressFree = pieces.unreserve


def _in_c(name, types):
    def call(*arguments):
        machine.calls.append((name, machine.thread_name()))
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
