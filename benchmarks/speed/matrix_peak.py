"""The highest rate at which this machine multiplies matrices, by torch's kernels or ours."""

import time

import torch

from modeling_roberta_repro.kernels import choose
from trainer_scripts.hardware import wait_for


def operations_a_second(precision: str, device: torch.device) -> float:
    side = 1536 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    linear = torch.nn.Linear(side, side, device=device, dtype=matrix.dtype).requires_grad_(False)
    kernels = [linear, choose(device).freeze([linear], precision, None, gelu=False)]
    seconds = []
    for kernel in kernels * 3:
        started = time.perf_counter()
        kernel(matrix)
        wait_for(device)
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)
