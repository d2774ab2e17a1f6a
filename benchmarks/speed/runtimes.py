"""The inference runtimes as contenders, each with the settings that its documentation advises for a CPU."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from .worker import OFFICIAL, Batch, Run


def native_engine(precision: Any, threads: int, model: str = OFFICIAL) -> Run:
    """Ours, as the commands run it."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    from trainer_scripts import Embedder

    engine = Embedder.from_pretrained(model, device="cpu", precision=precision).engine

    def run(batch: Batch) -> Any:
        real = batch["attention_mask"] == 1
        states = engine.run(_unpadded(batch), None, None, "states")
        padded = np.zeros((*real.shape, states.shape[1]), np.float32)
        padded[real] = states
        return padded

    return run


def onnx_runtime(models: Path, precision: str, threads: int) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(models / f"{precision}.onnx", options, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {name: x.astype("int32") for name, x in batch.items()})[0]


def openvino(models: Path, precision: str, threads: int) -> Run:
    request = _compiled(models, precision, threads, {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
    return lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)[0]


def openvino_streams(models: Path, precision: str, threads: int) -> Run:
    """With the throughput hint, and half of a batch on each of two streams. The halves have the same shape."""
    model = _compiled(models, precision, threads, {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": 2})
    requests = [model.create_infer_request() for _ in range(2)]

    def run(batch: Batch) -> Any:
        used = requests[: len(batch["input_ids"])]
        for number, request in enumerate(used):
            request.start_async({name: np.array_split(x, len(used))[number] for name, x in batch.items()})
        for request in used:
            request.wait()
        return np.concatenate([request.get_output_tensor().data for request in used])

    return run


def _compiled(models: Path, precision: str, threads: int, hints: dict[str, Any]) -> Any:
    import openvino

    settings = {**hints, "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    if precision != "int8":  # Left alone, it would choose bf16 where the processor has it.
        settings["INFERENCE_PRECISION_HINT"] = precision.replace("fp", "f")
    return openvino.Core().compile_model(models / ("int8.xml" if precision == "int8" else "fp32.xml"), "CPU", settings)


def ctranslate2(models: Path, precision: str, threads: int) -> Run:
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1"
    import ctranslate2

    compute_type = precision.replace("fp", "float")
    model = ctranslate2.Encoder(str(models / "ctranslate2"), compute_type=compute_type, intra_threads=threads)

    return lambda batch: model.forward_batch(_unpadded(batch)).last_hidden_state


def _unpadded(batch: Batch) -> list[list[int]]:
    return [ids[real == 1].tolist() for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
