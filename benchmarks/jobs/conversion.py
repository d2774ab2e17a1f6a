"""A classifier in each runtime's quickest form to open. This runs in the peers' environment.

python -m benchmarks.jobs.conversion CLASSIFIER TEXTS OUT
"""

import sys
from pathlib import Path

import ctranslate2
import numpy as np
import onnxruntime
from transformers import AutoTokenizer, RobertaForSequenceClassification

from ..speed.conversion import convert


def main(classifier: str, texts: str, out: str) -> None:
    tokenizer, models = AutoTokenizer.from_pretrained(classifier), Path(out)
    lines = Path(texts).read_text(encoding="utf-8").splitlines()[-32:]
    convert(models, [dict(tokenizer([line], truncation=True, return_tensors="np")) for line in lines], classifier)
    for precision in ("fp32", "int8"):  # With the weights in a file of their own, which is then mapped.
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(models / f"{precision}.optimised.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{precision}.data")
        onnxruntime.InferenceSession(models / f"{precision}.onnx", options, ["CPUExecutionProvider"])
    converter = ctranslate2.converters.TransformersConverter(classifier)
    converter.convert(str(models / "ctranslate2-int8"), quantization="int8", force=True)
    for number, weight in enumerate(
        RobertaForSequenceClassification.from_pretrained(classifier).classifier.parameters()
    ):
        np.save(models / f"head{number}.npy", weight.detach().numpy())
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.save(str(models / "tokenizer.json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
