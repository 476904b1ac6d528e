"""From logits to a token."""

import random

import torch

from kvfabric.control.routing import Sampling

_GREEDY_BELOW = 1e-5


def sample(logits: torch.Tensor, sampling: Sampling, position: int) -> int:
    """The draw depends on the seed and the position alone, so any worker can take over."""
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    chances, tokens = (logits.double() / sampling.temperature).softmax(-1).sort(descending=True)
    running = chances.cumsum(-1)
    last = min(int(torch.searchsorted(running, sampling.top_p)), len(tokens) - 1)
    draw = random.Random(f"{sampling.seed}/{position}").random() * float(running[last])
    return int(tokens[min(int(torch.searchsorted(running, draw)), last)])
