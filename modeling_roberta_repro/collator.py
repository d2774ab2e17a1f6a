"""The public collator: padding, and a fresh mask on every call."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .inputs import IGNORED
from .masking import Masker, Masking


class DataCollatorForDynamicMasking:
    """Pads a batch and masks it as RoBERTa does, differently on every call.

    Examples are lists of ids, or mappings with `input_ids` and optionally `attention_mask`. Other
    columns are not needed and not returned. Randomness comes from torch, so `set_seed` repeats a run.

    Args:
        tokenizer: The RoBERTa, XLM-RoBERTa or CamemBERT tokenizer that encoded the examples.
        mlm_probability: The share of ordinary tokens that become targets.
        masking: Whether a target is a "token", a whole "word" or a "span" of words.
        pad_to_multiple_of: Round the padded length up to a multiple of this.
        mlm: As in stock's collator. If false, nothing is masked, and every real token is its own label.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        mlm_probability: float = 0.15,
        *,
        masking: Masking = "token",
        pad_to_multiple_of: int | None = None,
        mlm: bool = True,
    ) -> None:
        if isinstance(mlm_probability, bool):
            raise ValueError("The second argument is mlm_probability here, and mlm in stock's. Pass both by name.")
        self.mlm = mlm
        self.tokenizer = tokenizer
        self._masker = Masker(tokenizer, mlm_probability, masking)
        self._multiple = pad_to_multiple_of or 1

    def __call__(self, examples: Sequence[Mapping[str, Any] | Sequence[int] | Tensor]) -> dict[str, Tensor]:
        # `DataLoader` gives each worker its own torch seed in each epoch, and does no such thing for NumPy.
        seed = int(torch.randint(2**62, (), device="cpu"))
        rows = []
        for number, example in enumerate(examples):
            columns = example if isinstance(example, Mapping) else {"input_ids": example}
            if "input_ids" not in columns:
                raise ValueError(f"An example has columns {list(columns)} but no input_ids. Tokenize the text first.")
            ids = np.asarray(columns["input_ids"], dtype=np.int64)
            real = np.asarray(columns.get("attention_mask", ids != self.tokenizer.pad_token_id), dtype=np.int64)
            # Processes of one run share their torch seed. The ids tell their batches apart.
            random = np.random.default_rng([seed, number, zlib.crc32(ids.tobytes())])
            masked, labels = self._masker(ids, random, real) if self.mlm else (ids, np.where(real, ids, IGNORED))
            rows.append({"input_ids": masked, "attention_mask": real, "labels": labels})
        return pad_masked_rows(rows, self.tokenizer.pad_token_id, self.tokenizer.padding_side, self._multiple)


def pad_masked_rows(
    rows: Sequence[Mapping[str, Any]], pad_token_id: int, side: str = "right", multiple: int = 1
) -> dict[str, Tensor]:
    width = -(-max(len(row["input_ids"]) for row in rows) // multiple) * multiple
    batch = {}
    for name, filler in (("input_ids", pad_token_id), ("attention_mask", 0), ("labels", IGNORED)):
        padded = np.full((len(rows), width), filler, dtype=np.int64)
        for line, row in zip(padded, rows, strict=True):
            start = width - len(row[name]) if side == "left" else 0
            line[start : start + len(row[name])] = row[name]
        batch[name] = torch.from_numpy(padded)
    return batch
