"""A device for a torch that has only the CPU. It computes for real, and refuses what CUDA or MPS would.

torch loads it by the entry point beside this file, in any process that has this folder on its path.
"""

import torch
from torch.utils import _pytree, backend_registration

aten = torch.ops.aten
NAME = "standin"
DEVICE = None
# CUDA takes these with their indices on the CPU.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# Their result's shape depends on values.
DATA_DEPENDENT = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)
FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "linspace", "eye")
# Each operation at which the CPU would have had to wait for a GPU.
waits = []


class Held(torch.Tensor):
    """On the device. `values` is where its numbers really are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError(f"{NAME} has no float64")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        held = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        held.values = values
        return held

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **(kwargs or {}))

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "values"})
        return twin

    def __repr__(self):
        return f"Held({self.values})"

    def tolist(self):
        return self.cpu().tolist()


def _compute(operation, *args, **kwargs):
    given, kind = _pytree.tree_leaves((args, kwargs)), operation.overloadpacket
    held = {id(each.values): each for each in given if isinstance(each, Held)}
    on_cpu = [each for each in given if isinstance(each, torch.Tensor) and not isinstance(each, Held)]
    copies, target = kind in (aten.copy_, aten._to_copy), kwargs.get("device") or DEVICE
    stays = isinstance(args[0], Held) if kind is aten.copy_ else torch.device(target).type == NAME
    if any(isinstance(each, torch.Generator) for each in given):
        raise RuntimeError(f"{operation}: a CPU generator cannot draw on {NAME}")
    mixes = any(each.ndim for each in on_cpu)
    if mixes and not copies and not (kind in INDEXING and isinstance(args[0], Held)):
        raise RuntimeError(f"{operation}: some tensors are on {NAME}, and some on the CPU")
    blocks = not (kwargs.get("non_blocking") or (kind is aten.copy_ and any(args[2:])))
    if kind in DATA_DEPENDENT or (copies and not stays) or (blocks and (on_cpu if copies else mixes)):
        waits.append(operation)

    args, kwargs = _pytree.tree_map_only(Held, lambda each: each.values, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        result = operation(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    def on_device(values):
        if not (operation._schema.is_mutable and id(values) in held):
            return Held(values)
        changed = held[id(values)]
        if (changed.shape, changed.stride()) != (values.shape, values.stride()):
            changed.data = Held(values)
        return changed

    return _pytree.tree_map_only(torch.Tensor, on_device, result) if stays else result


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def is_current_stream_capturing(self):
        return False


def register():
    global DEVICE, _LIBRARY
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    DEVICE, _LIBRARY = torch.device(NAME, 0), torch.library.Library("aten", "IMPL", "PrivateUse1")
    for name in FACTORIES:
        packet, _, overload = name.partition(".")
        factory = getattr(getattr(aten, packet), overload or "default")
        _LIBRARY.impl(name, lambda *args, _made_by=factory, **kwargs: _compute(_made_by, *args, **kwargs))
    _LIBRARY.impl("_copy_from", lambda source, target, *rest: _compute(aten.copy_.default, target, source, *rest))
