"""Training only the rows of the embedding table that the training texts use.

The table is a third of roberta-base and two thirds of XLM-R, and AdamW would pass over all of it at each step. A row
that no text uses gets no gradient, so only weight decay moves it, and that shrinks all such rows by one factor.

Shapes: V = tokens in the vocabulary, U = those that are used, D = hidden size.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from ..runs.batches import TrainingRow


class UsedRows(nn.Module):
    """Stands in for an embedding table during training, and gives the same vectors.

    `weight` [U + 1, D] has the used rows, and then a row of ones that gets no gradient either. So whatever the
    schedule, that row holds the factor by which the others have decayed.
    """

    def __init__(self, table: nn.Embedding, used: Tensor) -> None:
        super().__init__()
        # [V, D]. It is no parameter, so it is not saved, and it stays on the CPU wherever the model is or goes.
        self.whole = table.weight.detach().cpu()
        self.padding_idx = table.padding_idx
        self.used = nn.Buffer(used, persistent=False)  # [U], in ascending order.
        self.weight = nn.Parameter(functional.pad(self.whole[used], (0, 0, 0, 1), value=1.0))
        self.to(table.weight.device)

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.searchsorted(self.used, ids.contiguous()).clamp(max=len(self.used) - 1)
        vectors = functional.embedding(places, self.weight)
        if self.training:
            return vectors
        decayed = self.whole[ids.cpu()].to(vectors) * self.weight[-1]  # A scored text may have any token.
        return torch.where((self.used[places] == ids)[..., None], vectors, decayed)

    @torch.no_grad()
    def as_table(self) -> nn.Embedding:
        """The whole table as it now stands. On the CPU, it takes over the memory of the one from the start."""
        weight = self.weight.cpu()
        self.whole *= weight[-1]
        self.whole[self.used.cpu()] = weight[:-1]
        table: nn.Embedding = nn.Embedding.from_pretrained(self.whole, freeze=False, padding_idx=self.padding_idx)
        return table.to(self.weight.device)


def train_used_rows_alone(model: PreTrainedModel, rows: Iterable[TrainingRow]) -> None:
    used = torch.tensor(sorted({token for row in rows for token in _tokens(row["input_ids"])}))
    model.set_input_embeddings(UsedRows(model.get_input_embeddings(), used))


def restore_whole_table(model: PreTrainedModel) -> None:
    if isinstance(table := model.get_input_embeddings(), UsedRows):
        model.set_input_embeddings(table.as_table())


def _tokens(ids: list[Any]) -> Iterator[int]:
    """Those of one sequence, or of a list of windows or choices."""
    for sequence in ids if isinstance(ids[0], list) else [ids]:
        yield from sequence
