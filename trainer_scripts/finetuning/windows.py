"""Training on whole documents: the loss is that of their windows' pooled logits."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from modeling_roberta_repro.losses import sequence_loss

from ..tasks.task import Task


def pool_windows(model: PreTrainedModel, task: Task, at_once: int) -> None:
    """Let `forward` take `windows`, a count for each text. It keeps the activations of `at_once` windows at most."""
    plain = model.forward

    def logits_of(ids: Tensor, mask: Tensor) -> Tensor:
        logits: Tensor = plain(**task.encoder.with_token_types({"input_ids": ids, "attention_mask": mask})).logits
        return logits.float()

    def forward(windows: Tensor | None = None, **inputs: Any) -> Any:
        if windows is None:
            return plain(**inputs)
        *earlier, last = zip(inputs["input_ids"].split(at_once), inputs["attention_mask"].split(at_once), strict=True)
        parts = [*(checkpoint(logits_of, *part, use_reentrant=False) for part in earlier), logits_of(*last)]
        logits = torch.stack(list(map(task.pooled, torch.cat(parts).split(windows.tolist()))))
        loss = sequence_loss(logits, inputs["labels"], model.config, inputs.get("num_items_in_batch"), None)
        return SequenceClassifierOutput(loss=loss, logits=logits)

    model.forward = forward
