"""The benchmark's flags. What would stop a comparison is refused before the first one starts."""

import argparse
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainer_scripts.hardware import choose_device, has_bf16

INFERENCE = ("mixed", "sorted", "sentence", "long")
TRAINING = ("base", "small", "mrpc")
WORKS = (*INFERENCE, "shapes", *TRAINING, "memory")
PRECISIONS = ("fp32", "bf16", "int8")
# For ours, torch, OpenVINO and CTranslate2. ONNX Runtime has no such setting.
AVX2_ONLY = {
    "ROBERTA_REPRO_MAX_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description="Time our model against its peers.")
    parser.add_argument("--text", type=Path, help="English prose in UTF-8 (default: Python's documentation)")
    parser.add_argument("--mrpc", type=Path, help="MRPC's train.tsv, without which fine-tuning is left out")
    parser.add_argument("--peers", metavar="PYTHON", help="the peers' interpreter (default: time stock alone)")
    parser.add_argument("--only", nargs="*", choices=WORKS, help="with none, only draw the stored results")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, help="default: all that the device has")
    parser.add_argument("--device", default="cpu", help="on any other than cpu, the only peer is stock")
    parser.add_argument("--allocator", choices=["tuned", "system"], default="tuned", help="for every contender")
    parser.add_argument("--avx2", action="store_true", help="cap every contender at AVX2, without ONNX Runtime")
    parser.add_argument("--threads", type=int, choices=range(1, 1025), metavar="N", help="default: torch's")
    parser.add_argument("--no-compiled", action="store_true", help="leave compiled stock out, and its long start")
    parser.add_argument("--rounds", type=int, choices=range(1, 33), default=4, metavar="N", help="default: 4")
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="a comparison replaces its last result here"
    )
    options = parser.parse_args(arguments)

    for file in (options.text, options.mrpc, options.peers):
        if file and not Path(file).is_file():
            parser.error(f"{file} is not a file")
    if options.only is None:
        options.only = [name for name in WORKS if name != "mrpc" or options.mrpc]
    if "mrpc" in options.only and not options.mrpc:
        parser.error("--only mrpc needs --mrpc, with MRPC's train.tsv")

    device = choose_device(options.device)
    offered = ["fp32"] + ["bf16"] * (has_bf16(device) and not options.avx2) + ["int8"] * (device.type == "cpu")
    options.precision = options.precision or offered
    if lacking := [name for name in options.precision if name not in offered]:
        parser.error(f"{lacking[0]} has no fast kernels here. Choose --precision from: {', '.join(offered)}")
    if device.type != "cpu":
        options.peers = None
    compiles = not options.no_compiled and set(TRAINING) & set(options.only)
    if compiles and not shutil.which(os.environ.get("CXX", "g++")):
        parser.error("compiled stock needs a C++ compiler. Install g++, or add --no-compiled")
    return options


def conditions(options: argparse.Namespace) -> list[str]:
    """How a run differs from the usual one. Its results are labelled so, and are stored apart."""
    unusual = {
        options.device: options.device != "cpu",
        "system allocator": options.allocator == "system",
        "AVX2": options.avx2,
        f"threads {options.threads}": options.threads,
    }
    return [name for name, holds in unusual.items() if holds]
