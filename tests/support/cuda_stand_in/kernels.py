"""The stand-in's kernels: the CPU's, run on the card's memory."""

import ctypes
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_map, tree_map_only

aten, CPU = torch.ops.aten, torch.device("cpu")
HALF = torch.float16, torch.bfloat16
# These launch no kernel, so torch's own CUDA code runs.
NATIVE = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned"}
NATIVE |= {"_local_scalar_dense", "_fused_sdp_choice", "_efficientzerotensor", "copy_"}

_library = torch.library.Library("aten", "IMPL", "CUDA")


def register(launch):
    """`launch(stream)` tells the runtime of each kernel."""

    def launched(kernel, *args, **kwargs):
        launch(ctypes.c_long(torch._C._cuda_getCurrentRawStream(0)))
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            return kernel(*args, **kwargs)

    def copy(target, source, non_blocking=False):
        if target.is_cuda and source.is_cuda:
            launched(lambda: _on_host(target).copy_(_on_host(source)))
            return target
        with torch._C.DisableTorchFunction():  # A transfer goes down to cudaMemcpyAsync.
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            return aten.copy_.default.redispatch(keys, target, source, non_blocking)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are being replaced.
        for op, kernel in ({op: op for op in _cuda_operators()} | _SUBSTITUTES).items():
            _library.impl(op, partial(launched, partial(_run, op, kernel)))
        _library.impl("copy_", copy)
    torch.cuda._sleep = lambda cycles: None
    for name in ("flash", "cudnn", "mem_efficient"):  # The CPU has no counterpart of these.
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)


def _cuda_operators():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and packet not in NATIVE:
            op = getattr(getattr(aten, packet), overload or "default")
            if not op.is_view:
                yield op


def _on_host(x):
    """The same memory as a host tensor."""
    storage = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    host = torch.empty(0, dtype=x.dtype, device=CPU)
    return host.set_(alias, x.storage_offset(), x.shape, x.stride())


def _run(op, kernel, *args, **kwargs):
    given = {}  # The card's tensors, by the id of the host tensor that stands for each.

    def to_host(value):
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, torch.Generator):
            return None
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            if value.dim() and "index" not in op.name():
                raise RuntimeError(f"Expected all tensors to be on the same device in {op}.")
            return value
        # An empty `out=` is resized, which borrowed memory cannot be.
        host = _on_host(value) if value.numel() else torch.empty_like(value, device=CPU)
        given[id(host)] = value, host
        return host

    def to_card(host):
        if id(host) not in given:
            result = torch.empty_like(host, device="cuda")
        elif (result := given[id(host)][0]).shape == host.shape:
            return result
        else:
            result.resize_(host.shape)
        _on_host(result).copy_(host)
        return result

    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _drawing_from(kwargs.get("generator")) if is_random else nullcontext():
        args, kwargs = tree_map(to_host, (args, kwargs))
        result = kernel(*args, **kwargs)
    if op in _READS:
        torch.cuda.current_stream().synchronize()
    return tree_map_only(torch.Tensor, to_card, result)


@contextmanager
def _drawing_from(generator):
    """The CPU's kernel gets a seed from the card's generator, and moves that on if it draws."""
    generator = generator or torch.cuda.default_generators[0]
    before, offset = torch.get_rng_state(), generator.get_offset()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**31)
    seeded = torch.get_rng_state()
    try:
        yield
    finally:
        generator.set_offset(offset + 4 * (not torch.equal(seeded, torch.get_rng_state())))
        torch.set_rng_state(before)


def _in_float32(kernel, *args, **kwargs):
    """A card sums 16-bit products in float32. The CPU's 16-bit kernels are also very slow."""
    if (dtype := args[0].dtype) not in HALF:
        return kernel(*args, **kwargs)
    result = kernel(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype), result)


def _batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8, device=CPU)


def _batch_norm_backward(x, grad, *statistics_and_eps):
    *statistics, eps, _reserve = statistics_and_eps
    return aten.native_batch_norm_backward(grad, x, *statistics, True, eps, [True] * 3)


def _softmax(op, x, dim, to_float32):
    return op(x.float() if to_float32 else x, dim, False)


def _softmax_backward(op, grad, result, dim, dtype):
    return op(grad, result, dim, grad.dtype).to(dtype)


def _for_each(wrapper, *packets):
    return {packet.default: partial(wrapper, packet.default) for packet in packets}


# Where the host needs a value or a shape from the card, it waits.
_READS = {aten.equal.default, aten.nonzero.default, aten.masked_select.default}
_SUBSTITUTES = {
    aten.cudnn_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
    **_for_each(_in_float32, aten.convolution, aten.convolution_backward),
    **_for_each(_in_float32, aten.mm, aten.addmm, aten.bmm),
    **_for_each(_softmax, aten._softmax, aten._log_softmax),
    **_for_each(_softmax_backward, aten._softmax_backward_data, aten._log_softmax_backward_data),
}
