"""Stock roberta-base, or a classifier of its size, in each runtime's format. This runs in the peers' environment."""

import warnings
from pathlib import Path
from typing import Any

import ctranslate2
import nncf
import onnx
import openvino
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor, nn
from transformers import RobertaForSequenceClassification, RobertaModel

from .worker import OFFICIAL, Batch

INPUTS = ["input_ids", "attention_mask"]


class _Graph(nn.Module):
    def __init__(self, attention: str, classifier: str | None) -> None:
        super().__init__()
        if classifier:
            self.model = RobertaForSequenceClassification.from_pretrained(classifier, attn_implementation=attention)
        else:
            self.model = RobertaModel.from_pretrained(OFFICIAL, add_pooling_layer=False, attn_implementation=attention)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask=attention_mask)[0]


def convert(models: Path, calibration: list[Batch], classifier: str | None = None) -> None:
    warnings.simplefilter("ignore")
    models.mkdir(parents=True, exist_ok=True)
    example = (torch.tensor([[0, 9, 8, 2], [0, 9, 2, 1]]), torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]]))
    if not (models / "int8.onnx").exists():
        _for_onnx_runtime(_Graph("eager", classifier), models, example)
    if not (models / "int8.xml").exists():
        _for_openvino(_Graph("sdpa", classifier), models, example, calibration)
    if not (models / "ctranslate2" / "model.bin").exists():
        converter = ctranslate2.converters.TransformersConverter(classifier or OFFICIAL)
        converter.convert(str(models / "ctranslate2"), force=True)


def _for_onnx_runtime(graph: _Graph, models: Path, example: tuple[Tensor, ...]) -> None:
    axes = dict.fromkeys([*INPUTS, "hidden"], {0: "batch", 1: "length"})
    if not isinstance(graph.model, RobertaModel):
        axes["hidden"] = {0: "batch"}
    names: dict[str, Any] = {"input_names": INPUTS, "output_names": ["hidden"], "dynamic_axes": axes}
    file = models / "fp32.onnx"
    torch.onnx.export(graph.eval(), example, file, dynamo=False, opset_version=17, **names)
    optimised = optimize_model(str(file), "bert", num_heads=12, hidden_size=768)
    fused = optimised.get_fused_operator_statistics()
    print("ONNX Runtime fused", {name: count for name, count in fused.items() if count})
    assert fused["Attention"] == 12 and fused["SkipLayerNormalization"] >= 24, "The optimiser missed its patterns."
    optimised.change_graph_inputs_to_int32()
    optimised.save_model_to_file(str(file))
    quantize_dynamic(
        file,
        models / "int8.onnx",
        per_channel=True,
        reduce_range=not torch.cpu.get_capabilities().get("avx512_vnni"),  # Sums overflow otherwise.
        weight_type=QuantType.QInt8,
        op_types_to_quantize=["MatMul", "Attention"],
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _for_openvino(graph: _Graph, models: Path, example: tuple[Tensor, ...], calibration: list[Batch]) -> None:
    model = openvino.convert_model(graph.eval(), example_input=dict(zip(INPUTS, example, strict=True)))
    openvino.save_model(model, models / "fp32.xml", compress_to_fp16=False)
    quantised = nncf.quantize(
        model, nncf.Dataset(calibration), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration)
    )
    openvino.save_model(quantised, models / "int8.xml", compress_to_fp16=False)
