"""Tracing a model to ONNX, and checking the file in ONNX Runtime."""

import logging
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx_ir
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from transformers import PreTrainedModel

from modeling_roberta_repro import RobertaReproForMultipleChoice
from modeling_roberta_repro.families import longest_sequence
from tokenization.errors import InputError

log = logging.getLogger(__name__)


# Optimum and transformers.js look for a large model's weights under the second name.
WEIGHTS_FILE = "model.onnx_data"
INPUT_NAMES = ["input_ids", "attention_mask", "token_type_ids"]
# As a share of the largest output. Both sides are fp32, and only their kernels differ.
LIMIT = 1e-4
# One protobuf file holds 2 GB. A larger model keeps its weights in a second file.
LARGEST_SINGLE_FILE = 1_800_000_000


class _Outputs(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        options = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}
        return dict(
            self.model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids, **options)
        )


def export_and_check(model: PreTrainedModel, file: Path, takes_types: bool) -> dict[str, Any]:
    graph, names = _Outputs(model).eval(), INPUT_NAMES if takes_types else INPUT_NAMES[:2]
    has_choices = isinstance(model, RobertaReproForMultipleChoice)
    axes = dict(enumerate(["batch", "choices", "length"] if has_choices else ["batch", "length"]))
    traced_with = _padded_batch(model, (2, 3, 5) if has_choices else (2, 5))[: len(names)]
    length = min(37, longest_sequence(model.config))
    checked_with = _padded_batch(model, (3, 2, length) if has_choices else (3, length))[: len(names)]
    with torch.no_grad():
        expected = graph(*checked_with)

    log.info("Tracing the model.")
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        tracer = logging.getLogger("torch.onnx")
        stack.callback(tracer.setLevel, tracer.level)
        tracer.setLevel(logging.ERROR)
        program = torch.onnx.export(
            graph,
            traced_with,
            input_names=names,
            output_names=list(expected),
            dynamic_shapes=(axes,) * len(names),
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Each node holds a stack trace, with this machine's paths.
    is_large = 4 * model.num_parameters() > LARGEST_SINGLE_FILE
    onnx_ir.save(program.model, file, external_data=WEIGHTS_FILE if is_large else None)

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    outputs = session.run(list(expected), {name: x.numpy() for name, x in zip(names, checked_with, strict=True)})
    largest = 0.0
    for (name, reference), output in zip(expected.items(), outputs, strict=True):
        difference = (torch.from_numpy(output) - reference).abs().max().item()
        size = reference[reference > torch.finfo(reference.dtype).min].abs().max().item()
        if not difference <= LIMIT * max(size, 1.0):
            raise InputError(
                f"In ONNX Runtime, {name} is off by {difference:.1e}, so nothing was written. Upgrade onnxruntime "
                "and onnxscript, or export to roberta and convert that."
            )
        largest = max(largest, difference)
    return {
        "inputs": names,
        "outputs": list(expected),
        "checked_shape": " x ".join(map(str, checked_with[0].shape)),
        "largest_difference": float(f"{largest:.2e}"),
    }


def _padded_batch(model: PreTrainedModel, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    pad = model.config.pad_token_id
    ids = torch.randint(pad + 1, model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, ..., shape[-1] // 2 :] = 0
    return ids.masked_fill(mask == 0, pad), mask, ids % 2
