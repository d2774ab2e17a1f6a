"""The `cuda` set's route on a CPU: a stand-in for its one operator, and a count of what would make a GPU wait."""

import itertools
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from modeling_roberta_repro import cuda_kernels, kernels, losses
from modeling_roberta_repro import unpadding as batch

WAITING = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique", "equal"}
WAITING |= {"__bool__", "__int__", "__float__", "__index__"}


def efficient_attention(query, key, value, bias, offsets, key_offsets, longest, longest_key, dropout, *_, **__):
    """With the demands of `aten._efficient_attention_forward`."""
    bounds = offsets.tolist()
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    assert query.shape[0] == 1 and bias is None and offsets.dtype == torch.int32 and torch.equal(offsets, key_offsets)
    assert bounds[0] == 0 and min(lengths) > 0 and longest == longest_key == max(lengths)
    assert all(x.stride(-1) == 1 for x in (query, key, value))
    parts = zip(*(x.transpose(1, 2).split(lengths, dim=2) for x in (query, key, value)), strict=True)
    contexts = [functional.scaled_dot_product_attention(*part, dropout_p=dropout) for part in parts]
    return torch.cat(contexts, dim=2).transpose(1, 2), *[query.new_empty(0)] * 3, longest, longest


@contextmanager
def stand_in_gpu(operator=efficient_attention):
    """Yields the list of the operator's calls."""
    calls = []

    def counted(*arguments, **options):
        calls.append(arguments)
        return operator(*arguments, **options)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.dict("os.environ", {kernels.FORCED_SET: "cuda"}),
        patch.object(cuda_kernels.CudaKernels, "accepts", lambda *_: True),
        patch.object(batch, "is_on_host", lambda _: False),
        patch.object(losses, "is_on_host", lambda _: False),
    ):
        for key in ("AutogradCPU", "CPU"):
            library.impl("_efficient_attention_forward", counted, key)
        cuda_kernels.working_operator.cache_clear()
        try:
            yield calls
        finally:
            cuda_kernels.working_operator.cache_clear()


class Calls(TorchFunctionMode):
    """Counts calls into torch from Python. Reading an attribute, such as a shape, is not one."""

    def __init__(self):
        super().__init__()
        self.names, self.waits = Counter(), 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        if (name := function.__name__) != "__get__":
            self.names[name] += 1
        indices = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        by_mask = any(isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in indices)
        self.waits += name in WAITING or by_mask
        return function(*arguments, **(options or {}))
