"""What happens to a run's rows and model before the first step. In plain training, nothing does."""

import logging
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .data import FinetuningData

log = logging.getLogger(__name__)

# What a method has chosen, by name. The run's record stores it as `chosen`, and its `template` and `label_words` are
# reported. Unless they are calibrated, the trained model's logits are scaled to its `logit_spread`.
Found = dict[str, Any]


@dataclass(frozen=True)
class Start:
    """A model and its rows, as they are at the first step."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    data: FinetuningData
    found: Found = field(default_factory=dict)


class Method:
    """Plain training. The package `few_shot` has the other methods."""

    is_few_shot = False
    fixes_head = False  # Whether it fits a head that is not to be trained.
    scores_each_epoch = True

    def with_names(self, data: FinetuningData) -> FinetuningData:
        """The data, with any examples that the method makes of the labels' names."""
        return data

    def fit_start(self, start: Start, found: Found | None) -> Start:
        """Fit the model to the rows, in place, before any step.

        A resumed run passes what was `found` before: its checkpoint has the weights that go with that.
        """
        return start

    def explain(self, data: FinetuningData, found: Found) -> None:
        """Tell the user what was found."""
        if data.unlabelled:
            log.info("The rows without a label are not used. An embedder can use them, while the labels are few.")
