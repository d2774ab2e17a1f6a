"""A whole `predict` job on another runtime, as a careful user would write it: lines in, JSON Lines out.

    python peer.py RUNTIME MODELS PRECISION TUNING THREADS IN OUT

TUNING is `start`, for the quickest first answer, or `rate`, for the most rows a second. OpenVINO also has `streams`.
This file imports nothing of
ours, and as little else as it can.
"""

import json
import os
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.modules.update(torch=None, transformers=None, nncf=None)  # type: ignore[call-overload]  # As if not installed.

from collections.abc import Callable, Iterable  # noqa: E402
from typing import Any  # noqa: E402

import numpy as np  # noqa: E402
from tokenizers import Tokenizer  # noqa: E402

BATCH_TOKENS = 512  # Of 256, 512 and 2,048, the best for all three.
Run = Callable[[list[list[list[int]]]], Iterable[Any]]  # From batches of token ids to each one's logits.


def padded(rows: list[list[int]], dtype: str) -> dict[str, Any]:
    ids = np.array([row + [1] * (len(rows[0]) - len(row)) for row in rows], dtype)
    return {"input_ids": ids, "attention_mask": (ids != 1).astype(dtype)}


def onnx_runtime(models: str, precision: str, tuning: str, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # The file is optimised.
    options.add_session_config_entry("session.disable_prepacking", str(int(tuning == "start")))
    session = onnxruntime.InferenceSession(f"{models}/{precision}.optimised.onnx", options, ["CPUExecutionProvider"])
    return lambda batches: (session.run(None, padded(rows, "int32"))[0] for rows in batches)


def openvino(models: str, precision: str, tuning: str, threads: int) -> Run:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    if precision == "fp32":
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    if tuning == "streams":
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": 2}
    if tuning == "start":
        settings["CACHE_DIR"] = f"{models}/compiled"
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(f"{models}/{precision}.xml", "CPU", settings))

    def run(batches: list[list[list[int]]]) -> list[Any]:
        found: list[Any] = [None] * len(batches)
        queue.set_callback(lambda request, number: found.__setitem__(number, request.get_output_tensor().data.copy()))
        for number, rows in enumerate(batches):
            queue.start_async(padded(rows, "int64"), number)
        queue.wait_all()
        return found

    return run


def ctranslate2(models: str, precision: str, tuning: str, threads: int) -> Run:
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = str(int(tuning != "start"))
    import ctranslate2

    folder = f"{models}/ctranslate2{'-int8' * (precision == 'int8')}"
    model = ctranslate2.Encoder(folder, compute_type=precision.replace("fp", "float"), intra_threads=threads)
    dense, offset, out, bias = (np.load(f"{models}/head{n}.npy", mmap_mode="r") for n in range(4))  # It has no heads.
    return lambda batches: (
        np.tanh(np.asarray(model.forward_batch(rows).last_hidden_state)[:, 0] @ dense.T + offset) @ out.T + bias
        for rows in batches
    )


def main(runtime: str, models: str, precision: str, tuning: str, threads: str, source: str, out: str) -> None:
    run = globals()[runtime](models, precision, tuning, int(threads))
    tokenizer = Tokenizer.from_file(f"{models}/tokenizer.json")
    tokenizer.enable_truncation(512)
    with open(source, encoding="utf-8") as lines:  # noqa: PTH123 (pathlib is one more import)
        texts = lines.read().splitlines()
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast([text.strip() for text in texts])]
    order, found = sorted(range(len(ids)), key=lambda number: -len(ids[number])), dict[int, Any]()
    batches = []
    while order:
        size = max(1, BATCH_TOKENS // len(ids[order[0]]))
        batches.append(order[:size])
        order = order[size:]
    for batch, logits in zip(batches, run([[ids[number] for number in x] for x in batches]), strict=True):
        exponentials = np.exp(logits - logits.max(1, keepdims=True))
        found.update(zip(batch, exponentials / exponentials.sum(1, keepdims=True), strict=True))
    with open(out, "w", encoding="utf-8") as stream:  # noqa: PTH123
        for number, text in enumerate(texts):
            row = {"text": text, "label": int(found[number].argmax()), "probability": float(found[number].max())}
            stream.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
