"""Check our outputs, gradients, training and speed on a GPU. It needs no data and no network."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import torch
import transformers

from modeling_roberta_repro.configuration import SIZES
from modeling_roberta_repro.cuda_kernels import working_operator

from . import timings
from .agreement import agreements
from .models import DTYPES

# What is timed, the sequences in a batch, and the target against the best stock.
TIMED = {"packed pretraining": (timings.pretraining, 16, 1.5), "mixed-length inference": (timings.inference, 256, 2.5)}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cuda:0", "mps", "cpu"],
        help="default: the first GPU. CUDA_VISIBLE_DEVICES picks another. cpu tries the check itself",
    )
    parser.add_argument("--size", choices=SIZES, default="base", help="of the timed model (default: base)")
    parser.add_argument("--rows", type=int, choices=range(1, 4097), metavar="N", help="default: 16 and 256 a batch")
    parser.add_argument("--no-compiled", action="store_true", help="leave compiled stock out, and its long start")
    parser.add_argument("--no-commands", action="store_true", help="leave the training commands out")
    options = parser.parse_args(arguments)
    device, precisions = chosen_device(options.device), ["fp32"]
    if device.type == "cuda":
        precisions += ["fp16", "bf16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]
        _describe_card(device, precisions)

    print("Relative distance from stock in fp64:")
    found = list(agreements(device, precisions))
    for x in found:
        print(f"  {x.what}, {x.precision}: ours {x.ours:.1e}, stock {x.stock:.1e}{'' if x.holds else ', TOO FAR'}")
    if not all(x.holds for x in found):
        sys.exit("error: our numbers are off on this device. Set ROBERTA_REPRO_KERNELS=reference, and report this.")

    if not options.no_commands:
        _check_commands(device)

    print(f"Real tokens a second, size {options.size}, {precisions[-1]}:", flush=True)
    for title, (measure, rows, target) in TIMED.items():
        try:
            rates = measure(device, precisions[-1], options.size, options.rows or rows, not options.no_compiled)
        except torch.OutOfMemoryError:
            sys.exit(f"error: {title} with {options.rows or rows} rows does not fit this card. Lower --rows.")
        ratio = rates["ours"] / max(rate for name, rate in rates.items() if name != "ours")
        each = "; ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
        print(f"  {title}: {each}. That is {ratio:.2f}x the best stock, and the target is {target}x.", flush=True)


def chosen_device(name: str | None) -> torch.device:
    """A CUDA card comes with its number: without one, training refuses to choose among several."""
    if name == "cpu":
        return torch.device("cpu")
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if gpu is None or (name and torch.device(name).type != gpu.type):
        sys.exit(f"error: torch {torch.__version__} sees no such GPU. Run this where it sees one of CUDA or MPS.")
    return torch.device("cuda:0" if gpu.type == "cuda" else gpu.type)


def _check_commands(device: torch.device) -> None:
    try:
        importlib.import_module("datasets")
        from .commands import trials
    except ModuleNotFoundError as error:
        print(f"The training commands are NOT checked, since {error.name} is missing. `pip install .` brings it.")
        return
    print("A short run of each training command:", flush=True)
    for report, has_learned in trials(str(device)):
        print(f"  {report}", flush=True)
        if not has_learned:
            sys.exit("error: that command learned too little on this device. Use --device cpu, and report this.")


def _describe_card(device: torch.device, precisions: list[str]) -> None:
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, Transformers {transformers.__version__}")
    for precision in precisions:
        operator = working_operator(device, DTYPES[precision], 64, True)
        print(f"Attention in {precision}: {operator.__name__ if operator else 'padded, since no operator passed'}")


if __name__ == "__main__":
    main()
