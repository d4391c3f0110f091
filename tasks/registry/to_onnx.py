"""A model as ONNX, with the input `input` and the served model's named outputs."""

import logging
import os
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.embedder import Embedder, exported
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.registry.card import METADATA_KEY, ExportMetadata
from jepaflow.tasks.registry.export import Extras, Outputs

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
try:
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401 (torch's exporter needs it)
except ImportError:
    raise InputError('ONNX needs an extra: pip install ".[onnx]"') from None

INPUT = "input"
# The oldest that torch's exporter writes, so that the most runtimes read it.
OPSET = 18
# Protocol buffers end at 2 GiB.
MAX_BYTES = 2_000_000_000


class WithHead(nn.Module):
    def __init__(self, embedder: Embedder, head: Head | None) -> None:
        super().__init__()
        self.embedder, self.classify = embedder, bool(head and head.classes)
        self.head = nn.Linear(embedder.features, len(head.bias)) if head else None
        if head and self.head:
            self.head.load_state_dict({"weight": torch.tensor(head.weight), "bias": torch.tensor(head.bias)})

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        embeddings = self.embedder(x)[0]
        if self.head is None:
            return (embeddings,)
        scores = self.head(embeddings)
        return embeddings, scores.softmax(1) if self.classify else scores[:, 0]


def encode(embedder: Embedder, head: Head | None, metadata: ExportMetadata, _: Extras) -> bytes:
    if (size := sum(tensor.nbytes for tensor in embedder.state_dict().values())) > MAX_BYTES:
        raise InputError(f"--out: the encoder takes {size / 1e9:.1f} GB, and an ONNX file holds 2. Export safetensors.")
    names = ["embeddings", *([] if head is None else ["probabilities" if head.classes else "value"])]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of each torchvision operator that it lacks
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = exported(WithHead(embedder, head).eval(), (len(metadata.channels), *metadata.spec.size))
        converted = torch.onnx.export(
            program, input_names=[INPUT], output_names=names, opset_version=OPSET, verbose=False
        )
    assert converted
    converted.rename_axes({converted.model.graph.inputs[0].shape[0]: "batch"})  # type: ignore[index, dict-item]
    model = converted.model_proto
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    if head and head.classes:
        _add_label(model.graph, head.classes)
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata.model_dump_json()})
    return model.SerializeToString()


def decode(content: bytes, _: Config) -> Callable[[np.ndarray], Outputs]:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda x: dict(zip(names, session.run(names, {INPUT: np.ascontiguousarray(x)}), strict=True))


def _add_label(graph: onnx.GraphProto, classes: tuple[str, ...]) -> None:
    """torch has no strings, so the class's name is looked up here."""
    text, encoded = onnx.TensorProto.STRING, [name.encode() for name in classes]
    graph.initializer.append(onnx.helper.make_tensor("classes", text, [len(classes)], encoded))  # type: ignore[arg-type]
    graph.node.append(onnx.helper.make_node("ArgMax", ["probabilities"], ["class_index"], axis=1, keepdims=0))
    graph.node.append(onnx.helper.make_node("Gather", ["classes", "class_index"], ["label"]))
    graph.output.insert(1, onnx.helper.make_tensor_value_info("label", text, ["batch"]))
