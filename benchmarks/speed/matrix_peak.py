"""The highest rate at which this machine multiplies matrices, by any kernel that torch has."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from modeling_roberta_repro.cpu.frozen import Int8Linear, PackedLinear
from trainer_scripts.hardware import wait_for


def operations_a_second(precision: str, device: torch.device) -> float:
    side = 1536 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    kernels: list[Callable[[], object]]
    if precision == "int8":
        kernels = [partial(Int8Linear(matrix, matrix[0], None).product, matrix.abs().to(torch.uint8))]
    else:
        kernels = [partial(functional.linear, matrix, matrix), partial(PackedLinear(matrix, matrix[0]), matrix)]
    seconds = []
    for kernel in kernels * 3:
        started = time.perf_counter()
        kernel()
        wait_for(device)
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)
