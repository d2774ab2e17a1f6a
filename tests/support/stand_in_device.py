"""A stand-in for Apple's GPU, on which every command can run without one.

Its tensors are ordinary ones whose memory is marked. They report `mps` as their device, and refuse what a device
refuses: an operation with tensors on the CPU, `.numpy()`, and float64. Operators inside a backward pass are not seen.
"""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import accelerate.state
import accelerate.utils.imports
import torch
import transformers.utils.import_utils
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("mps", 0)
MARK = "is_on_the_stand_in"
# These may be given tensors of two devices. Their results, if any, lie where their first argument does.
MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "backward", "_has_compatible_shallow_copy_type", "__set__"}
# A device takes indices from the CPU. For each of these, the position of the indices among the arguments.
INDICES_AT = {"__getitem__": 1, "__setitem__": 1, "index_put": 1, "index_put_": 1}


def is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        return not tensor.is_sparse and not tensor.is_sparse_csr and hasattr(tensor.untyped_storage(), MARK)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def put_on_device(result):
    for tensor in tensors_in(result):
        if tensor.dtype == torch.float64:
            raise TypeError("The stand-in device has no float64.")
        if not tensor.is_meta:
            setattr(tensor.untyped_storage(), MARK, True)
    return result


class StandInDevice(TorchFunctionMode):
    """Sees each call into torch. `calls` counts, by name, those that ran on the device."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        if name == "__get__":
            return self._attribute(function, *arguments)
        if name in ("to", "cpu", "type_as"):
            return self._moved(*arguments, **options) if name != "cpu" else self._moved(arguments[0], "cpu")
        if name == "_parse_to":
            return function(*arguments, **options)
        tensors = tensors_in([arguments, options])
        runs_on_device = any(map(is_on_device, tensors))
        if name in ("numpy", "__array__") and runs_on_device and not options.get("force"):
            raise TypeError("A tensor on the stand-in device has no NumPy array. Call .cpu() first.")
        if options.get("device") is not None:
            return self._made(function, arguments, options)
        if name in MAY_MIX:
            self.calls[name] += runs_on_device
        elif runs_on_device:
            self._check_one_device(name, arguments, tensors)
            self.calls[name] += 1
            return put_on_device(function(*arguments, **options))
        return function(*arguments, **options)

    def _attribute(self, getter, tensor, *others):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor, *others)
        answers = {"device": DEVICE, "is_cpu": False, "is_mps": True}
        if name in answers and is_on_device(tensor):
            return answers[name]
        return put_on_device(value) if name in ("grad", "_grad") and is_on_device(tensor) else value

    def _moved(self, tensor, *arguments, copy=False, **options):
        """As `Tensor.to`. A move between devices copies."""
        if arguments and isinstance(model := arguments[0], Tensor):
            device, dtype = DEVICE if is_on_device(model) else model.device, model.dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        goes_to_device = is_on_device(tensor) if device is None else device.type == DEVICE.type
        moved = tensor.to(dtype or tensor.dtype, copy=copy or goes_to_device != is_on_device(tensor))
        return put_on_device(moved) if goes_to_device else moved

    def _made(self, function, arguments, options):
        """The result of a function that is told its device."""
        device = torch.device(options["device"])
        if device.type == "meta":
            return function(*arguments, **options)
        made = function(*arguments, **options | {"device": "cpu"})
        if not isinstance(made, Tensor):
            return made
        # `as_tensor` may return the memory that it was given, which must stay where it is.
        return self._moved(made.detach(), device).requires_grad_() if made.requires_grad else self._moved(made, device)

    def _check_one_device(self, name, arguments, tensors):
        if name in INDICES_AT and is_on_device(arguments[0]):
            tensors = tensors_in(arguments[INDICES_AT[name] + 1 :])
        # A single number on the CPU goes with any device.
        if strays := [tuple(x.shape) for x in tensors if x.ndim and not x.is_meta and not is_on_device(x)]:
            raise RuntimeError(f"{name} got tensors on two devices. Those on the CPU have the shapes {strays}.")


@contextmanager
def stand_in_device():
    """Make the stand-in torch's accelerator, also in threads that start meanwhile. Yields its `calls`."""
    calls, run = Counter(), threading.Thread.run

    def run_with_device(thread):
        with StandInDevice(calls):
            run(thread)

    answers = {
        torch.backends.mps: {"is_available": True, "is_built": True, "is_macos_or_newer": True},
        torch.accelerator: {"device_count": 1, "synchronize": None},
        torch.mps: {"is_available": True, "recommended_max_memory": 8e9, "driver_allocated_memory": 1}
        | dict.fromkeys(["empty_cache", "clear_graph_cache", "synchronize", "manual_seed"]),
        accelerate.state: {"get_torch_accelerator_backend": (DEVICE.type, torch.mps)},
    }
    with ExitStack() as stack:
        stack.callback(_forget_devices)
        for module, functions in answers.items():
            for name, answer in functions.items():
                # Not every release of these libraries has each function.
                stack.enter_context(patch.object(module, name, lambda *_, answer=answer, **__: answer, create=True))
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", _accelerator))
        stack.enter_context(patch.object(threading.Thread, "run", run_with_device))
        _forget_devices()
        with StandInDevice(calls):
            yield calls


def _accelerator(check_available=False):
    """torch itself asks without `check_available`, for streams and pinned memory, which the stand-in lacks."""
    return torch.device(DEVICE.type) if check_available else None


def _forget_devices():
    """Accelerate and Transformers remember which devices they found."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    for module in (transformers.utils.import_utils, accelerate.utils.imports):
        for name, function in vars(module).items():
            if "mps" in name and hasattr(function, "cache_clear"):
                function.cache_clear()
