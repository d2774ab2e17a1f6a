"""The weights with the lowest held-out loss so far, to go back to if a run ends clearly worse."""

from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_model, save_model
from torch import nn

from ..files import folders
from ..runs.folder import RunFolder

CLEARLY_WORSE = 0.1  # In nats. On a few kilobytes of held-out text, the loss wavers by nearly this much.


class Scored(NamedTuple):
    step: int
    loss: float


class BestWeights:
    """They are in a file with their step and loss, so they outlast a stop. One process alone may use it."""

    def __init__(self, folder: RunFolder) -> None:
        self.file, self.scratch = folder.work / "best" / "weights.safetensors", folder.scratch

    def offer(self, model: nn.Module, scored: Scored) -> None:
        stored = self._stored()
        if stored is None or scored.loss < stored.loss:
            (staging := self.scratch / "best").mkdir()
            save_model(model, str(staging / self.file.name), {"step": str(scored.step), "loss": str(scored.loss)})
            folders.move_into_place(staging, self.file.parent, self.scratch)

    def restore_if_better(self, model: nn.Module, last_loss: float) -> Scored | None:
        """Put them into the model if its own are clearly worse, and otherwise delete them."""
        stored = self._stored()
        if stored and last_loss > stored.loss + CLEARLY_WORSE:
            load_model(model, self.file)
            return stored
        self.forget()
        return None

    def forget(self) -> None:
        folders.vacate(self.file.parent, self.scratch)

    def _stored(self) -> Scored | None:
        try:
            with safe_open(self.file, "pt") as stored:
                return Scored(int(stored.metadata()["step"]), float(stored.metadata()["loss"]))
        except (FileNotFoundError, SafetensorError):
            return None
