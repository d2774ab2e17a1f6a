"""Where sequences start, and RoBERTa's position numbering.

Shapes: S = rows of the batch, L = padded length.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .inputs import check_shape


def sequence_starts(
    padded: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, options: Mapping[str, Any]
) -> Tensor | None:
    """[S, L] bool, in each way that `DataCollatorWithFlattening` can say it. None if each row is one sequence."""
    rows, length = padded.shape[:2]
    if attention_mask is not None and attention_mask.ndim == 4:
        return None
    if (offsets := options.get("cu_seq_lens_q")) is not None:
        places = torch.arange(rows * length, device=padded.device).view(rows, length)
        return (places[:, :, None] == offsets.to(padded.device)).any(2) | (places % length == 0)
    if (numbers := options.get("seq_idx")) is not None:
        check_shape("seq_idx", numbers, padded)
        return _jumps(numbers.to(padded.device), step=0)
    if position_ids is not None and attention_mask is None:  # Transformers' own rule.
        return _jumps(position_ids.expand(rows, length), step=1)
    return None


def number_positions(padded: Tensor, pad_token_id: int, real: Tensor | None, starts: Tensor | None) -> Tensor:
    """Position ids [S, L]. The released weights count from just past the padding id, and skip padding."""
    if padded.ndim == 2:
        counted = padded != pad_token_id
    elif real is None:
        counted = torch.ones_like(padded[:, :, 0], dtype=torch.bool)
    else:  # A masked token within a text keeps its place, as its id would.
        counted = real.long().cumsum(1) > 0
    counts = counted.long().cumsum(1)
    if starts is not None:
        counts = counts - ((counts - counted.long()) * starts).cummax(1).values
    return counts * counted + pad_token_id


def _jumps(numbers: Tensor, step: int) -> Tensor:
    return numbers - torch.cat([numbers[:, :1] + 1, numbers[:, :-1]], dim=1) != step
