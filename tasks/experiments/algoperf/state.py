"""A submission's state, whatever objects hold it, as named tensors. Nothing is pickled.

What is stored is an outline in JSON, and the tensors in it. It is loaded back into the objects that the submission
has just made again, so functions and classes are never stored, and whatever referred to the model refers to it again.
"""

import collections
import enum
import json
import logging
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jepaflow.configs.support.errors import IntegrityError
from jepaflow.tasks.experiments.algoperf.submission import Unstorable

FORMAT = 1
PLAIN = (type(None), bool, int, float, str)
# These can be made from nothing, so a submission may add them to its state at any step.
CONTAINERS = {
    kind.__name__: kind
    for kind in (dict, list, tuple, set, collections.OrderedDict, collections.Counter, types.SimpleNamespace)
}
UNCHANGING = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, logging.Logger)


def capture(state: Any, model: nn.Module, given: Mapping[str, object]) -> dict[str, Tensor]:
    """`given` are objects besides the model's that the state may refer to, but does not own."""
    writer = _Writer(model, given)
    outline = json.dumps({"format": FORMAT, "state": writer.write(state)})
    return {"outline": torch.frombuffer(bytearray(outline.encode()), dtype=torch.uint8), **writer.tensors}


def restore(fresh: Any, stored: Mapping[str, Tensor], model: nn.Module, given: Mapping[str, object]) -> Any:
    outline = json.loads(stored["outline"].numpy().tobytes())
    if outline["format"] != FORMAT:
        raise IntegrityError(f"a submission's state has format {outline['format']}; this release reads {FORMAT}.")
    return _Reader(model, given, stored).read(outline["state"], fresh)


def _borrowed(model: nn.Module, given: Mapping[str, object]) -> dict[str, Any]:
    parts = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
    return {**given, **{f"model.{name}": part for name, part in parts}}


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Writer:
    """A node of the outline is a plain value, or a list of its kind and what that needs."""

    def __init__(self, model: nn.Module, given: Mapping[str, object]) -> None:
        borrowed = _borrowed(model, given)
        self._names = {id(part): name for name, part in borrowed.items()}
        self._owners = {_memory(part): name for name, part in borrowed.items() if isinstance(part, Tensor)}
        self._seen: dict[int, tuple[int, Any]] = {}  # holding on to each keeps its id from being used again
        self.tensors: dict[str, Tensor] = {}

    def write(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return ["id", self._names[value]] if type(value) is int and value in self._names else value
        if id(value) in self._names:
            return ["borrowed", self._names[id(value)]]
        if isinstance(value, tuple):
            return ["tuple", [self.write(item) for item in value]]
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        return self._first(value)

    def _first(self, value: Any) -> list[Any]:
        kind = type(value).__name__
        match value:
            case Tensor() if value.numel() and _memory(value) in self._owners:
                return ["view", self._owners[_memory(value)], value.shape, value.stride(), value.storage_offset()]
            case Tensor():
                strides, on_cpu = torch.empty_like(value, device="meta").stride(), value.device.type == "cpu"
                return ["tensor", self._keep(value), strides, on_cpu, value.requires_grad]
            case np.ndarray() | np.generic():
                return ["numpy", self._keep(torch.from_numpy(np.array(value))), isinstance(value, np.generic)]
            case torch.Generator():
                return ["generator", self.write(value.get_state())]
            case np.random.Generator():
                return ["generator", self.write(value.bit_generator.state)]
            case np.random.RandomState():
                return ["generator", self.write(value.get_state(legacy=False))]
            case random.Random():
                return ["generator", self.write(value.getstate())]
            case dict():
                return ["mapping", kind, [[self.write(key), self.write(item)] for key, item in value.items()]]
            case list() | set() | collections.deque():
                return ["items", kind, [self.write(item) for item in value]]
            case Iterator():
                raise Unstorable(f"its state holds an iterator ({kind}), which cannot be stored")
        if isinstance(value, UNCHANGING) or not hasattr(value, "__dict__"):
            return ["unchanging", kind]
        return ["object", kind, {name: self.write(item) for name, item in vars(value).items()}]

    def _keep(self, tensor: Tensor) -> str:
        name = f"tensor.{len(self.tensors)}"
        self.tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return name


class _Reader:
    def __init__(self, model: nn.Module, given: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
        self._borrowed, self._tensors = _borrowed(model, given), tensors
        self._device = next(model.parameters()).device
        self._seen: list[Any] = []
        # Each fresh object is filled once at most, and never one that is the model's.
        self._taken = {id(part) for part in self._borrowed.values()}
        self._model_memory = {_memory(part) for part in self._borrowed.values() if isinstance(part, Tensor)}

    def read(self, node: Any, fresh: Any) -> Any:
        match node:
            case ["id", name]:
                return id(self._borrowed[name])
            case ["borrowed", name]:
                return self._borrowed[name]
            case ["again", place]:
                return self._seen[place]
            case ["tuple", nodes]:
                items = self._items(nodes, fresh)
                return fresh._make(items) if hasattr(fresh, "_make") else tuple(items)
            case ["view", name, *placing]:
                return self._note(self._borrowed[name].detach().as_strided(*placing))
            case ["tensor", name, strides, on_cpu, requires_grad]:
                device = "cpu" if on_cpu else self._device
                return self._note(
                    self._tensor(self._tensors[name], strides, device, fresh).requires_grad_(requires_grad)
                )
            case ["numpy", name, is_scalar]:
                array = self._tensors[name].numpy().copy()
                return self._note(array[()] if is_scalar else array)
            case ["generator", state]:
                return _with_state(self._note(fresh), self.read(state, None))
            case ["unchanging", kind]:
                return self._note(fresh if type(fresh).__name__ == kind else _made(kind))
            case [form, kind, content]:
                usable = type(fresh).__name__ == kind and id(fresh) not in self._taken
                return self._fill(self._note(fresh if usable else _made(kind)), form, content)
        return node

    def _note(self, value: Any) -> Any:
        self._seen.append(value)
        self._taken.add(id(value))
        return value

    def _items(self, nodes: list[Any], fresh: Any) -> list[Any]:
        before = list(fresh) if isinstance(fresh, list | tuple | collections.deque) else []
        return [self.read(node, before[place] if place < len(before) else None) for place, node in enumerate(nodes)]

    def _fill(self, holder: Any, form: str, content: Any) -> Any:
        if form == "items":
            items = self._items(content, holder)
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(items)
            return holder
        mapping, filled = holder if form == "mapping" else vars(holder), {}
        for key_node, node in content if form == "mapping" else content.items():
            key = self.read(key_node, None)
            filled[key] = self.read(node, mapping.get(key))
        mapping.clear()
        mapping.update(filled)
        return holder

    def _tensor(self, stored: Tensor, strides: list[int], device: torch.device | str, fresh: Any) -> Tensor:
        """In place where it can be, so that views of one buffer stay that."""
        fits = isinstance(fresh, Tensor) and (fresh.shape, fresh.dtype) == (stored.shape, stored.dtype)
        if not fits or id(fresh) in self._taken or _memory(fresh) in self._model_memory:
            fresh = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device)
        fresh.detach().copy_(stored)
        return fresh


def _made(kind: str) -> Any:
    if kind not in CONTAINERS:
        raise Unstorable(f"its state gains a {kind} that init_optimizer_state does not make, so it cannot be restored")
    return CONTAINERS[kind]()


def _with_state(generator: Any, state: Any) -> Any:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case torch.Generator() | np.random.RandomState():
            generator.set_state(state)
        case _:
            _made("random generator")
    return generator
