"""Each library as a function from texts to vectors, or from pairs to scores. All but `ours` run in the peers'
environment. A call gets its inputs, and the batch size that suits their length.
"""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LONGEST = {EMBEDDER: 256, RERANKER: 512}
FILES = {
    ("onnx", "fp32"): "onnx/model_O3.onnx",
    ("onnx", "int8"): "onnx/model_int8.onnx",
    ("openvino", "fp32"): "openvino/openvino_model.xml",
    ("openvino", "int8"): "openvino/openvino_model_qint8_quantized.xml",
}
Run = Callable[[tuple[list[Any], int]], Any]


def ours(name: str, precision: Any, threads: int, **_: Any) -> Run:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    from trainer_scripts import Embedder, Predictor

    if name == EMBEDDER:
        embedder = Embedder.from_pretrained(name, device="cpu", precision=precision)
        return lambda batch: embedder.embed(batch[0])
    reranker = Predictor.from_pretrained(name, device="cpu", precision=precision)
    return lambda batch: [found.label for found in reranker.predict(batch[0])]


def sentence_transformers(name: str, precision: str, threads: int, folder: Path, backend: str) -> Run:
    import torch

    torch.set_num_threads(threads)
    options: dict[str, Any] = {} if backend == "torch" else {"file_name": FILES[backend, precision]}
    if backend == "onnx":
        import onnxruntime

        options["session_options"] = onnxruntime.SessionOptions()
        options["session_options"].intra_op_num_threads = threads
    if backend == "openvino":
        options["ov_config"] = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
        options["ov_config"] |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {}
    model = _class_for(name)(str(folder), device="cpu", backend=backend, model_kwargs=options)
    if name == EMBEDDER:
        return lambda batch: model.encode(batch[0], batch_size=batch[1])
    return _by_length(lambda pairs, size: model.predict(pairs, batch_size=size))


def fastembed(name: str, precision: str, threads: int, folder: Path) -> Run:
    """On the optimised graph, and on sorted texts, neither of which it has by default."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    described = {"sources": ModelSource(hf=name), "model_file": FILES["onnx", precision]}
    options = {"specific_model_path": str(folder), "threads": threads}
    if name == EMBEDDER:
        TextEmbedding.add_custom_model("local", pooling=PoolingType.MEAN, normalization=True, dim=384, **described)
        embedder = TextEmbedding("local", **options)
        return _by_length(lambda texts, size: list(embedder.embed(texts, batch_size=size)))
    TextCrossEncoder.add_custom_model("local", **described)
    reranker = TextCrossEncoder("local", **options)
    return _by_length(lambda pairs, size: list(reranker.rerank_pairs(pairs, batch_size=size)))


def openvino_streams(name: str, precision: str, threads: int, folder: Path) -> Run:
    """With the throughput hint, and its batches queued for two streams."""
    import openvino
    from tokenizers import Tokenizer

    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": 2, "INFERENCE_NUM_THREADS": threads}
    settings |= {"ENABLE_HYPER_THREADING": True} | ({"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {})
    model = openvino.Core().compile_model(folder / FILES["openvino", precision], "CPU", settings)
    queue, tokenizer = openvino.AsyncInferQueue(model), Tokenizer.from_file(str(folder / "tokenizer.json"))
    fields, found = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}, {}

    def note(request: Any, batch: tuple[int, Any]) -> None:
        (start, mask), output = batch, request.get_output_tensor(0).data
        sums = output[:, 0].copy() if name == RERANKER else (output * mask[:, :, None].astype(np.float32)).sum(1)
        found[start] = sums if name == RERANKER else sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def in_batches(encodings: list[Any], size: int) -> Any:
        for start in (starts := range(0, len(encodings), size)):
            for encoding in (batch := encodings[start : start + size]):
                encoding.pad(len(batch[0]))
            inputs = {key: np.array([getattr(x, field) for x in batch]) for key, field in fields.items()}
            queue.start_async(inputs, (start, inputs["attention_mask"]))
        queue.wait_all()
        return np.concatenate([found.pop(start) for start in starts])

    queue.set_callback(note)
    return lambda batch: _by_length(in_batches)((tokenizer.encode_batch_fast(batch[0]), batch[1]))


def ctranslate2(name: str, precision: str, threads: int, folder: Path) -> Run:
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import ctranslate2
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    kind, tokenizer = precision.replace("fp", "float"), Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = ctranslate2.Encoder(str(folder / "ctranslate2"), compute_type=kind, intra_threads=threads)
    head = {key: x for key, x in load_file(folder / "model.safetensors").items() if key.startswith("classifier")}

    def one_batch(encodings: list[Any]) -> Any:
        output = model.forward_batch([x.ids for x in encodings], token_type_ids=[x.type_ids for x in encodings])
        if name == RERANKER:
            return np.asarray(output.pooler_output) @ head["classifier.weight"][0] + head["classifier.bias"]
        states = np.asarray(output.last_hidden_state)
        sums = np.stack([rows[: len(x)].sum(0) for rows, x in zip(states, encodings, strict=True)])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def in_batches(encodings: list[Any], size: int) -> Any:
        return np.concatenate([one_batch(encodings[n : n + size]) for n in range(0, len(encodings), size)])

    return lambda batch: _by_length(in_batches)((tokenizer.encode_batch_fast(batch[0]), batch[1]))


def convert(name: str, folder: Path, calibration: list[Any]) -> None:
    """Write the model in every peer's format."""
    import ctranslate2
    import nncf
    import openvino
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from sentence_transformers import export_optimized_onnx_model

    kind = _class_for(name)
    (model := kind(name, device="cpu")).save(str(folder))
    for backend in ("onnx", "openvino"):
        converted = kind(str(folder), device="cpu", backend=backend, model_kwargs={"export": True})
        converted.save(str(scratch := folder / "scratch"))
        shutil.copytree(scratch / backend, folder / backend, dirs_exist_ok=True)
        if backend == "onnx":
            export_optimized_onnx_model(converted, "O3", str(folder))
    quantize_dynamic(
        *(folder / FILES["onnx", precision] for precision in ("fp32", "int8")),
        per_channel=True,
        reduce_range=not torch.cpu.get_capabilities().get("avx512_vnni"),  # Sums overflow otherwise.
        weight_type=QuantType.QInt8,
        op_types_to_quantize=["MatMul", "Attention"],
        extra_options={"DefaultTensorType": 1},
    )
    samples = nncf.Dataset([dict(model.tokenizer([x], truncation=True, return_tensors="np")) for x in calibration])
    graph = openvino.Core().read_model(folder / FILES["openvino", "fp32"])
    quantised = nncf.quantize(graph, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration))
    openvino.save_model(quantised, folder / FILES["openvino", "int8"], compress_to_fp16=False)
    backend = model.tokenizer.backend_tokenizer
    backend.no_padding()
    backend.enable_truncation(LONGEST[name])
    backend.save(str(folder / "tokenizer.json"))
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | dict.fromkeys(["max_length", "model_max_length"], LONGEST[name])))
    (folder / "special_tokens_map.json").write_text(json.dumps(model.tokenizer.special_tokens_map))
    ctranslate2.converters.TransformersConverter(name).convert(str(folder / "ctranslate2"), force=True)


def _class_for(name: str) -> Any:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    return SentenceTransformer if name == EMBEDDER else CrossEncoder


def _by_length(run: Callable[[list[Any], int], Any]) -> Run:
    """Run the inputs sorted by length, so that little is padding, and return the results in their first order."""

    def length(item: Any) -> int:
        return sum(map(len, item)) if isinstance(item, tuple) else len(item)

    def in_order(batch: tuple[list[Any], int]) -> Any:
        order = np.argsort([-length(item) for item in batch[0]])
        return np.asarray(run([batch[0][number] for number in order], batch[1]))[np.argsort(order)]

    return in_order
