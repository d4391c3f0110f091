"""Tracing a network into a program that needs none of its code."""

import copy

import torch


def exported(network: torch.nn.Module, shape: tuple[int, ...]) -> torch.export.ExportedProgram:
    """For any number of samples of `shape`. While it traces, no other thread may run a network."""
    # The archive stores a tensor plainly only if it is contiguous; an example of one sample would fix the batch size.
    network = copy.deepcopy(network).requires_grad_(False)
    for tensor in network.parameters():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    program = torch.export.export(network, (torch.zeros(2, *shape),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for node in program.graph.nodes:  # or the model would name folders of the machine that trained it
        node.meta.pop("stack_trace", None)
    return program
