"""Stand-ins for CuPy and nvImageCodec that keep what makes the real ones dangerous.

A stream runs nothing until someone waits for it, so every missing wait gives wrong numbers.
A freed block goes straight back to the pool of the stream that allocated it. A copy from pinned
memory reads it when it runs, and keeps no array alive. The device and stream belong to the thread.
"Device" memory is host memory, so a kernel compiled for the CPU can run on it.
"""

import ctypes
import io
import itertools
import threading
import time
import weakref
from collections import defaultdict, deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

POISON = 0xAB


def make_cupy(kernels, devices=2):
    lock, handles = threading.RLock(), itertools.count(100)
    streams, pools = {}, defaultdict(list)
    record = SimpleNamespace(pinned={}, pinned_ever=[], copies=[], blocks=0, devices_used=set())
    record.registered, record.gathered, record.compiled = {}, 0, []

    class Local(threading.local):
        def __init__(self):
            self.device = 0
            self.stacks = [[Stream.null] for _ in range(devices or 1)]
            self.current = [Stream.null] * (devices or 1)

    class Stream:
        def __init__(self, non_blocking=False, ptr=None, device_id=None):
            self.ptr = next(handles) if ptr is None else ptr
            self.device_id = local.device if device_id is None else device_id
            self.queue = streams.setdefault(self.ptr, deque())

        def use(self):
            assert self.device_id in (-1, local.device), "a stream of another device"
            local.current[local.device] = self
            return self

        def __enter__(self):
            local.stacks[local.device].append(self.use())
            return self

        def __exit__(self, *error):
            local.stacks[local.device].pop()
            local.stacks[local.device][-1].use()

        def record(self, event=None):
            event = event or Event()
            event.stream = self
            self.queue.append(lambda: setattr(event, "done", True))
            return event

        def wait_event(self, event):
            self.queue.append(event.reach)

        def synchronize(self):
            self.record().reach()

    class Event:
        def __init__(self, block=False, disable_timing=False):
            self.done = False

        def reach(self):
            with lock:
                while not self.done:
                    self.stream.queue.popleft()()

        def synchronize(self):
            self.reach()

    class Device:
        def __init__(self, id):
            self.id = id

        def __enter__(self):
            self.previous = local.device
            set_device(self.id)

        def __exit__(self, *error):
            set_device(self.previous)

    def host_alloc(size, flags):
        record.devices_used.add(local.device)
        block = np.full(size, POISON, np.uint8)
        record.pinned[block.ctypes.data] = block
        record.pinned_ever.append(size)
        return block.ctypes.data

    def host_register(address, size, flags):
        record.devices_used.add(local.device)
        assert address not in record.registered
        record.registered[address] = size

    def copy_async(target, source, size, kind, stream):
        windows = record.registered.copy().items()
        assert any(start <= source and source + size <= start + room for start, room in windows)
        record.gathered += size
        streams[stream].append(lambda: ctypes.memmove(target, source, size))

    class ndarray:
        def __init__(self, shape, dtype):
            self.shape, self.dtype = tuple(shape), np.dtype(dtype)
            self.size = int(np.prod(shape))
            self.nbytes = self.size * self.dtype.itemsize
            self.device, self.stream = Device(local.device), current_stream()
            pool = pools[local.device, self.stream.ptr, self.nbytes]
            with lock:
                block = pool.pop() if pool else np.full(self.nbytes, POISON, np.uint8)
                record.blocks += 1
            weakref.finalize(self, free, pool, block)
            self.memory = block.view(dtype).reshape(shape)
            self.data = SimpleNamespace(ptr=block.ctypes.data)

        def set(self, host, stream=None):
            assert (host.shape, host.dtype) == (self.shape, self.dtype) and host.flags.c_contiguous
            source, pinned = host.copy(), False
            for start, block in record.pinned.copy().items():
                if 0 <= (offset := host.ctypes.data - start) < len(block):
                    source, pinned = np.ndarray(host.shape, host.dtype, block, offset), True
            record.copies.append((host.nbytes, pinned))
            enqueue(stream, self.memory, source)

        def copy(self):
            result = ndarray(self.shape, self.dtype)
            enqueue(None, result.memory, self.memory)
            return result

        def get(self):
            current_stream().synchronize()
            return self.memory.copy()

        def __dlpack_device__(self):
            return self.memory.__dlpack_device__()

        def __dlpack__(self, **options):
            view = self.memory.view()
            weakref.finalize(view, id, self)  # The tensor keeps the block from the pool.
            return view.__dlpack__(**options)

    def free(pool, block):
        with lock:
            pool.append(block)
            record.blocks -= 1

    def enqueue(stream, target, source):
        (stream or current_stream()).queue.append(lambda: np.copyto(target, source))

    def raw_kernel(source, name):
        def launch(grid, block, arguments):
            values = [
                ctypes.c_void_p(each.data.ptr) if isinstance(each, ndarray) else ctypes.c_int(each)
                for each in arguments
            ]
            assert all(isinstance(each, ndarray | np.int32) for each in arguments)
            library = kernels(source)
            kernel = getattr(library, name)
            current_stream().queue.append(lambda: library.launch(kernel, *grid, *block, *values))

        launch.compile = lambda: (time.sleep(0.05), record.compiled.append(name))
        return launch

    def current_stream(device=-1):
        return local.current[local.device if device == -1 else device]

    def set_device(device):
        record.devices_used.add(device)
        local.device = device

    def count_devices():
        if not devices:
            raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return devices

    Stream.null = Stream(ptr=0, device_id=-1)
    local = Local()
    cupy = type("cupy", (), {})()  # Hashable, as a module is.
    cupy.ndarray = cupy.empty = ndarray
    cupy.RawKernel, cupy.record = raw_kernel, record
    cupy.cuda = SimpleNamespace(
        Device=Device,
        Event=Event,
        ExternalStream=lambda ptr, device_id: Stream(ptr=ptr, device_id=device_id),
        Stream=Stream,
        get_current_stream=current_stream,
        is_available=lambda: devices > 0,
        runtime=SimpleNamespace(
            deviceSynchronize=lambda: [Stream(ptr=ptr).synchronize() for ptr in list(streams)],
            getDevice=lambda: local.device,
            getDeviceCount=count_devices,
            freeHost=record.pinned.pop,
            hostAlloc=host_alloc,
            hostAllocPortable=1,
            hostRegister=host_register,
            hostUnregister=record.registered.pop,
            memcpyAsync=copy_async,
            memcpyHostToDevice=1,
            setDevice=set_device,
        ),
    )
    return cupy


def make_torch_cuda(cupy):
    """The parts of `torch.cuda` that choose a stream. Its choice is separate from CuPy's."""
    local = threading.local()

    def external(ptr, device=None):
        return SimpleNamespace(cuda_stream=ptr)

    def current_stream(device=None):
        return getattr(local, "stream", external(0))

    @contextmanager
    def stream(chosen):
        previous = current_stream()
        local.stream = chosen or previous
        try:
            yield
        finally:
            local.stream = previous

    return {
        "ExternalStream": external,
        "Stream": lambda: external(cupy.cuda.Stream().ptr),
        "current_device": cupy.cuda.runtime.getDevice,
        "current_stream": current_stream,
        "is_available": lambda: True,
        "stream": stream,
    }


def make_nvimgcodec(cupy):
    codec = SimpleNamespace(DecodeParams=SimpleNamespace, decoded=[], refused=set(), decoders=[])

    class Decoded:
        def __init__(self, pixels, stream):
            memory = np.full_like(pixels, POISON)
            stream.queue.append(lambda: np.copyto(memory, pixels))
            weakref.finalize(self, memory.fill, POISON)
            self.__cuda_array_interface__ = memory.__array_interface__

    class Decoder:
        def __init__(self, device_id, max_num_cpu_threads):
            assert device_id == cupy.cuda.runtime.getDevice()
            codec.decoders.append(weakref.ref(self))

        def decode(self, sources, *, params, cuda_stream):
            assert not params.apply_exif_orientation
            stream = cupy.cuda.Stream(ptr=cuda_stream)
            codec.decoded += sources
            return [None if data in codec.refused else self.one(data, stream) for data in sources]

        def one(self, data, stream):
            from PIL import Image  # Only the tests of images need it.

            try:  # The end marker makes a truncated file pass, as it does on the real one.
                pixels = np.array(Image.open(io.BytesIO(data + b"\xff\xd9")).convert("RGB"))
            except OSError:
                return None
            return Decoded(pixels, stream)

    codec.Decoder = Decoder
    return codec
