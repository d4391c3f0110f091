"""Named torch tensors: as specs and raw bytes, as one hash, and under prefixes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from jepaflow.tasks.sharding.specs import Read, TensorSpec, hash_weights

TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4_X2": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C32": torch.complex32,
    "C64": torch.complex64,
    "C128": torch.complex128,
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def bytes_of(tensor: Tensor) -> memoryview:
    """Row-major bytes: the tensor's own memory if it is contiguous and on the CPU, or else a copy."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # A single entry counts as contiguous whatever its stride, but only a stride of 1 can be viewed as bytes.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def spec_of(tensor: Tensor) -> TensorSpec:
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
        raise ValueError(f"a {tensor.layout} tensor of {tensor.dtype} cannot be stored; make it dense and unquantised")
    return TensorSpec(dtype=DTYPE_NAMES[tensor.dtype], shape=tuple(tensor.shape))


def as_raw(tensors: Mapping[str, Tensor]) -> tuple[dict[str, TensorSpec], Read]:
    specs = {name: spec_of(tensors[name]) for name in sorted(tensors)}
    views = {name: bytes_of(tensor) for name, tensor in tensors.items()}
    return specs, lambda name, offset, size: views[name][offset : offset + size]


def weights_hash(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 over sorted names, dtypes, shapes and bytes: the same in any file, shard layout or memory format."""
    return hash_weights(*as_raw(tensors))


def strip_prefix(tensors: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{part}."): value for name, value in tensors.items() if name.startswith(f"{part}.")}


def add_prefixes(**parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{part}.{name}": value for part, tensors in parts.items() for name, value in tensors.items()}
