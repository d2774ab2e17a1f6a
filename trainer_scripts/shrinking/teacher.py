"""The teacher's last hidden states, from which its head makes all else. Shapes: T = tokens, D = hidden size."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..hardware import total_memory
from ..inference.batching import as_batch, checked
from ..tasks.encoding import TextEncoder
from .data import Lesson

MEMORY_SHARE = 0.25


class Teacher:
    """States are kept for the next pass while they fit. All are rounded alike, so that keeping them changes nothing."""

    def __init__(self, frozen: PreTrainedModel, encoder: TextEncoder, keeps_states: bool) -> None:
        self.model, self.encoder, self.kept = frozen, encoder, dict[int, Tensor]()
        memory = total_memory(torch.device("cpu")) / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.room = MEMORY_SHARE * memory * keeps_states

    def states(self, lessons: Sequence[Lesson]) -> Tensor:
        """[T, D], with the sequences laid end to end."""
        new = {lesson.number: lesson.ids for lesson in lessons if lesson.number not in self.kept}
        found = dict(zip(new, self._run(list(new.values())), strict=True)) if new else {}
        for number, states in found.items():
            if self.room >= states.nbytes:
                self.kept[number], self.room = states, self.room - states.nbytes
        parts = [(found if lesson.number in found else self.kept)[lesson.number] for lesson in lessons]
        return torch.cat(parts).to(self.model.device).float()

    @torch.no_grad()
    def _run(self, sequences: list[list[int]]) -> list[Tensor]:
        batch = as_batch(sequences, self.model.config.pad_token_id, self.model.device)
        states = self.model(**self.encoder.with_token_types(batch)).last_hidden_state
        states = checked(states[batch["attention_mask"] == 1], self.model)
        return [part.half() for part in states.split(list(map(len, sequences)))]
