"""A stand-in for a GPU: its tensors report another device, but are computed on the CPU.

Like a GPU, it raises on a mix of devices. It counts the reads that would make the host wait, can be made to run out of
memory, and replays recorded operations as a CUDA graph would.
"""

from collections import Counter
from functools import cache
from threading import current_thread, main_thread

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device("privateuseone", 0)
CPU = torch.device("cpu")
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIBRARY = []

waits = Counter()
"""The operations for which the main thread has waited, by name."""
limits = {"values": float("inf")}
"""A convolution whose output has more values than this runs out of memory."""
_recordings = []


class OnDevice(torch.Tensor):
    """Its storage carries the host's, so that a tensor whose `data` is replaced keeps its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation is aten._has_compatible_shallow_copy_type.default:
            return all(isinstance(tensor, OnDevice) for tensor in args)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE):  # as in inference mode
            return operation._op_dk(_COMPOSITE, *args, **kwargs or {})
        return _run(operation, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({_to_host(self)})"


def _wrap(host):
    tensor = torch.Tensor._make_wrapper_subclass(
        OnDevice, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
    )
    tensor.untyped_storage().host = host.untyped_storage()
    return tensor


def _to_host(value):
    if isinstance(value, OnDevice):
        host = torch.empty(0, dtype=value.dtype, device=CPU)
        return host.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())
    return CPU if isinstance(value, torch.device) else value


def _run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    foreign = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim]
    is_transfer = operation.overloadpacket in (aten.copy_, aten._to_copy)
    is_indexing = operation.overloadpacket in _INDEXING and isinstance(args[0], OnDevice)
    if foreign and not (is_transfer or (is_indexing and all(not each.is_floating_point() for each in foreign))):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    leaves_device = kwargs.get("device") == CPU
    if _would_wait(operation, args, kwargs, tensors, bool(foreign) or leaves_device):
        if _recordings:
            raise RuntimeError(f"{operation} is not permitted while a graph is captured")
        waits[str(operation)] += current_thread() is main_thread()

    host_args, host_kwargs = tree_map(_to_host, (args, kwargs))
    for recording in _recordings:
        recording.remember(host_args, host_kwargs)
    result = operation(*host_args, **host_kwargs)
    for recording in _recordings:
        recording.calls.append((operation, host_args, host_kwargs, result))
    if operation is aten.convolution.default and result.numel() > limits["values"]:
        raise torch.OutOfMemoryError("the stand-in is out of memory")
    if leaves_device:
        return result.clone()
    given = dict(zip(map(id, tree_leaves((host_args, host_kwargs))), tree_leaves((args, kwargs)), strict=True))
    is_in_place = operation._schema.is_mutable
    is_inference = args[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        return tree_map_only(
            torch.Tensor, lambda x: given[id(x)] if is_in_place and id(x) in given else _wrap(x), result
        )


def _would_wait(operation, args, kwargs, tensors, involves_host):
    if operation.overloadpacket in _INDEXING:
        return involves_host or any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if involves_host:
        return not (kwargs.get("non_blocking") or args[2:] == (True,))
    if operation is aten.repeat_interleave.Tensor:
        return "output_size" not in kwargs
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


class _Recording:
    def __init__(self):
        self.calls = []
        self.before = {}

    def remember(self, *arguments):
        for tensor in tree_leaves(arguments):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() not in self.before:
                self.before[tensor.untyped_storage()] = tensor.untyped_storage().clone()

    def replay(self):
        for operation, args, kwargs, outputs in self.calls:
            if not operation.is_view:
                for output, new in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if output is not None and output.data_ptr() != new.data_ptr():
                        output.copy_(new)


def capture(work, device):
    """Stands in for `graphs.capture`. Whatever Python decided while recording stays so in every replay."""
    recording = _Recording()
    _recordings.append(recording)
    try:
        with torch.random.fork_rng([]):
            output = work()
    finally:
        _recordings.clear()
        for storage, before in recording.before.items():
            storage.copy_(before)
    return recording.replay, output


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


@cache
def register():
    """Make the device known to PyTorch, for the rest of the process."""
    backend_registration._setup_privateuseone_for_python_backend("standin", backend_module=_Backend())
    library = torch.library.Library("aten", "IMPL")
    _LIBRARY.append(library)

    def implement(operation):
        def allocate(*args, **kwargs):
            return _wrap(operation(*args, **kwargs | {"device": CPU, "pin_memory": False}))

        library.impl(operation, allocate, "PrivateUse1")

    for operation in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, *_RANGES):
        implement(operation)
    library.impl("_copy_from", lambda source, to, _=False: _run(aten.copy_.default, (to, source), {}), "PrivateUse1")
