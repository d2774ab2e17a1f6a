"""BERT's second task. It exists only here: the paper dropped it, and so does the product."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from modeling_roberta_repro import RobertaReproForMaskedLM
from modeling_roberta_repro.inputs import IGNORED
from modeling_roberta_repro.losses import target_loss


class WithNextSentence(nn.Module):
    def __init__(self, language_model: RobertaReproForMaskedLM) -> None:
        super().__init__()
        width = language_model.config.hidden_size
        self.language_model = language_model
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, is_next: Tensor) -> dict[str, Any]:
        hidden, targets = self.language_model.roberta(input_ids, attention_mask)[0], labels != IGNORED
        masked = target_loss(self.language_model.lm_head, hidden[targets], labels[targets], None)
        return {"loss": masked + functional.cross_entropy(self.head(hidden[:, 0]), is_next)}
