"""The layout of the `out` folder of a run."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenization.errors import InputError
from tokenization.model_files import MODEL_MARKER

from ..files import folders

log = logging.getLogger(__name__)

MODEL_FILES = (MODEL_MARKER, "model.safetensors")


class RunFolder:
    def __init__(self, path: Path, record_name: str = "run.json") -> None:
        self.path, self.work = path, path / "_work"
        self.data, self.scratch = self.work / "data", self.work / "scratch"
        # `Trainer` writes a checkpoint here, and it moves to `path` only when whole.
        self.trainer_output = self.scratch / "saving"
        self.record, self.model_listing = self.work / record_name, self.work / folders.CONTENTS
        self._damaged: dict[Path, str | None] = {}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        if not self.record.exists():
            folders.check_unused(self.path, allowed={self.work.name})
            folders.check_unused(self.work, allowed={self.scratch.name})
        with folders.scratch_folder(self.scratch, self.path):
            yield

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        """Yield a staging folder whose files become the finished model."""
        yield (staging := folders.new_staging(self.scratch))
        folders.withdraw(self.path, self.model_listing, MODEL_MARKER)
        folders.list_contents(staging, self.model_listing, "model")
        folders.publish(staging, self.path, MODEL_MARKER)

    def holds_model(self) -> bool:
        return all((self.path / name).exists() for name in MODEL_FILES)

    def check_model(self, files: list[str]) -> None:
        needed = [name for name in files if name.endswith((".json", ".safetensors"))]
        if name := folders.damaged_file(self.path, needed, self.model_listing):
            again = f"move {MODEL_FILES[1]} away and run the same call to make the model again"
            raise InputError(f"{self.path / name} is damaged or was changed. Restore it, or {again}.")

    def checkpoints(self) -> list[Path]:
        """The checkpoints that are whole, oldest first."""
        return [path for path in self._numbered() if not self._damage_in(path)]

    def latest_checkpoint(self) -> Path | None:
        for path in reversed(self._numbered()):
            if not (name := self._damage_in(path)):
                return path
            log.warning(f"{path} is incomplete or damaged ({name}), and is passed over.")
        return None

    def adopt_checkpoint(self, step: int, keep: int, best_step: int | None) -> None:
        """Move the checkpoint that `Trainer` just wrote into place, and only then prune."""
        checkpoint = self.path / f"checkpoint-{step}"
        folders.move_into_place(self.trainer_output / checkpoint.name, checkpoint, self.scratch)
        self._damaged[checkpoint] = None
        for old in self.checkpoints()[:-keep] if keep > 0 else []:
            if step_of(old) != best_step:
                folders.discard(old, self.scratch)

    def discard_checkpoints(self) -> None:
        for checkpoint in self._numbered():
            folders.discard(checkpoint, self.scratch)

    def _numbered(self) -> list[Path]:
        return sorted(
            (x for x in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", x.name)), key=step_of
        )

    def _damage_in(self, checkpoint: Path) -> str | None:
        """The name of a damaged file in a checkpoint, if any. Each checkpoint is read through only once."""
        if checkpoint not in self._damaged:
            kind = "adapter_" if (checkpoint / "adapter_config.json").exists() else ""  # LoRA saves only its own.
            names = [*(kind + name for name in MODEL_FILES), "trainer_state.json", "optimizer.pt", "scheduler.pt"]
            names += [file.name for pattern in ("rng_state*.pth", "scaler.pt") for file in checkpoint.glob(pattern)]
            self._damaged[checkpoint] = folders.damaged_file(checkpoint, names, checkpoint / folders.CONTENTS)
        return self._damaged[checkpoint]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
