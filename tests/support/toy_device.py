"""A second device, "toy", whose memory and kernels are the host's.

Importing this registers it for good, so only the subprocesses of `test_devices.py` do. To torch it
is a real device: tensors are plain tensors, mixing them with the host's is an error, and it draws
from a generator of its own. `meter` counts its bytes and the host's reads, and can limit its size.
"""

import functools
import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch.utils import _pytree, backend_registration

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Meter:
    def __init__(self):
        self.live = 0
        self.allocations = 0
        self.reset()

    def reset(self):
        self.peak = self.live
        self.emptied = 0  # Calls of `empty_cache`.
        self.reads = 0  # Each would make the host wait for a real device.
        self.moved = 0  # Bytes over the bus, in either direction.
        self.limit = None  # The most live bytes, beyond which memory runs out.
        self.stream = None  # While set, it is handed the copies from the host.

    def allocate(self, size):
        if self.limit is not None and self.live + size > self.limit:
            raise torch.OutOfMemoryError(f"toy out of memory. Tried to allocate {size} bytes.")
        self.live += size
        self.allocations += 1
        self.peak = max(self.peak, self.live)

    def free(self, size):
        self.live -= size


class Module(backend_registration._DummyBackendModule):
    """What `torch.toy` offers."""

    generator = torch.Generator()

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed + 1_000_003)  # Not the host's numbers.

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def empty_cache(self):
        meter.emptied += 1

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


meter = Meter()
backend_registration._setup_privateuseone_for_python_backend("toy", Module())
torch.autograd.set_multithreading_enabled(False)  # A device thread would outlive the interpreter.
DEVICE = torch.device("toy", 0)


def on_host(tensor):
    """The same memory as a host tensor, uncounted."""
    memory = getattr(tensor.untyped_storage(), "memory", None) or torch.UntypedStorage(0)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(memory, *layout)


def _on_device(host, tensor=None):
    """Hand a host tensor's memory to the device, where it counts until its last view dies."""
    memory = host.untyped_storage()
    size = memory.nbytes()
    meter.allocate(size)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, size)
    storage.memory, storage.serial = memory, meter.allocations
    weakref.finalize(storage, meter.free, size)
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)
    return tensor


@contextmanager
def _device_generator():
    host = torch.get_rng_state()
    torch.set_rng_state(Module.generator.get_state())
    try:
        yield
    finally:
        Module.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _run(op, *args, **kwargs):
    """Any operation: the host's kernel, on the same memory."""
    originals = {}

    def convert(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            if value.dim() and "index" not in op.name():
                raise RuntimeError(f"Expected all tensors to be on the same device in {op}.")
            return value
        host = on_host(value)
        originals[id(host)] = value, host
        return host

    def convert_back(host):
        if id(host) not in originals:
            return _on_device(host)
        tensor, _ = originals[id(host)]
        return tensor if tensor.shape == host.shape else _on_device(host.clone(), tensor)

    args, kwargs = _pytree.tree_map(convert, (args, kwargs))
    with _device_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        result = op(*args, **kwargs)
    if isinstance(result, (int, float, complex)) or op in (aten.nonzero.default,):
        meter.reads += 1
    if op in (aten.empty.memory_format, aten.empty_strided.default) and result.is_floating_point():
        result.fill_(torch.nan)  # So that reading before writing shows.
    return _pytree.tree_map_only(torch.Tensor, convert_back, result)


def _copy(source, target, non_blocking=False):
    meter.moved += target.nbytes if source.is_cpu or target.is_cpu else 0
    if target.is_cpu:
        meter.reads += 1
        return target.copy_(on_host(source))
    if source.is_cpu and meter.stream is not None:
        meter.stream.enqueue(source, target, non_blocking)
    else:
        on_host(target).copy_(source if source.is_cpu else on_host(source))
    return target


def _convolution_backward(grad, x, weight, *settings):
    return _run(aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *settings)


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`, which would crash asking for an allocator that Python cannot provide."""
    if storage.device != DEVICE:
        return clone(storage)
    return _on_device(
        torch.empty(0, dtype=torch.uint8).set_(clone(storage.memory))
    ).untyped_storage()


def _register(library):
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if op.is_view or packet == "set_":  # These touch no values.
                library.impl(op, functools.partial(op.redispatch, CPU_KERNEL))
            else:
                library.impl(op, functools.partial(_run, op))
    library.impl("_copy_from", _copy)
    library.impl("convolution_overrideable", functools.partial(_run, aten.convolution.default))
    library.impl("convolution_backward_overrideable", _convolution_backward)
    return library


_library = _register(torch.library.Library("aten", "IMPL", "PrivateUse1"))
torch.UntypedStorage.clone = _clone_storage
