"""The two collectives that data-parallel experts need, and that vLLM's CPU build lacks."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Extension:
    """Naming this in `--worker-extension-cls` has each rank import the module."""


def _from_all_ranks(communicator, value):
    values = [None] * communicator.world_size
    torch.distributed.all_gather_object(values, value, communicator.cpu_group)
    return values


def all_gatherv(communicator, tensors, dim=0, sizes=None):
    by_rank = _from_all_ranks(communicator, [each.clone() for each in tensors])
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def reduce_scatterv(communicator, tensor, dim=0, sizes=None):
    total = sum(_from_all_ranks(communicator, tensor.clone()))
    return total.split(sizes, dim)[communicator.rank_in_group]


CpuCommunicator.all_gatherv = all_gatherv
CpuCommunicator.reduce_scatterv = reduce_scatterv
