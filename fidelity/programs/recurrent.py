"""Recurrent layers train on 16 series of 8000 steps, beside batches that are already on the GPU.

The arguments are the number of layers, the number of batches, and each model to record the peak of, as in GRU-128.
"""

import sys

import torch
from torch import nn

from memcases import record

SERIES, STEPS, FEATURES = 16, 8000, 9
depth, count, *models = sys.argv[1:]
batches = [
    (torch.randn(SERIES, STEPS, FEATURES, device="cuda"), torch.randn(SERIES, STEPS, device="cuda"))
    for _ in range(int(count))
]


def peak_of(kind, width):
    layers, head = model = nn.ModuleList(
        [getattr(nn, kind)(FEATURES, width, int(depth), batch_first=True), nn.Linear(width, 1)]
    )
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for series, targets in batches[:3]:
        optimizer.zero_grad()
        nn.functional.mse_loss(head(layers(series)[0]).squeeze(-1), targets).backward()
        optimizer.step()
    return torch.cuda.max_memory_allocated()


for name in models:
    kind, width = name.split("-")
    record(name, peak_of(kind, int(width)))
