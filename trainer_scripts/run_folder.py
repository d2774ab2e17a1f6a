"""The layout of the `--out` folder of `pretrain` and `finetune`."""

import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tokenization.folders import check_unused, emptied, flush, locked

from .results import say


class RunFolder:
    def __init__(self, path: Path, record_name: str = "run.json") -> None:
        self.path, self.work = path, path / "_work"
        self.data = self.work / "data"
        # `Trainer` writes a checkpoint here, and it moves to `path` only when whole.
        self.trainer_output = self.work / "saving"
        self.record = self.work / record_name

    @contextmanager
    def claimed(self) -> Iterator[None]:
        created = not self.path.exists()
        if not self.record.exists():
            check_unused(self.path, allowed={"_work"})
        with locked(self.work / "lock", self.path):
            try:
                emptied(self.trainer_output)
                yield
            finally:
                shutil.rmtree(self.trainer_output, ignore_errors=True)
                if not self.record.exists() and not self.data.exists():
                    shutil.rmtree(self.path if created else self.work, ignore_errors=True)

    def holds_model(self) -> bool:
        return all((self.path / name).exists() for name in ("config.json", "model.safetensors"))

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        numbered = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(filter(_is_whole, numbered), key=step_of)

    def latest_checkpoint(self) -> Path | None:
        whole = self.checkpoints()
        for path in sorted(set(self.path.glob("checkpoint-*")) - set(whole)):
            say(f"warning: {path} is incomplete, and is passed over.")
        return whole[-1] if whole else None

    def adopt_checkpoint(self, step: int, keep: int, best_step: int | None) -> None:
        """Move the checkpoint that `Trainer` just wrote into place, and only then prune."""
        name = f"checkpoint-{step}"
        flush(self.trainer_output / name)
        self._discard(self.path / name)
        (self.trainer_output / name).rename(self.path / name)
        if keep > 0:
            for old in self.checkpoints()[:-keep]:
                if step_of(old) != best_step:
                    self._discard(old)

    def discard_checkpoints(self) -> None:
        for checkpoint in self.checkpoints():
            self._discard(checkpoint)

    def _discard(self, checkpoint: Path) -> None:
        if checkpoint.exists():  # Moved first, so that a kill cannot leave half of it under its own name.
            shutil.rmtree(checkpoint.rename(self.trainer_output / "discarded"))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _is_whole(checkpoint: Path) -> bool:
    """Ours always are. This catches one that a copy or a failing disk has cut short."""
    kind = "adapter_" if (checkpoint / "adapter_config.json").exists() else ""  # LoRA saves only what it trains.
    try:
        with safe_open(checkpoint / f"{kind}model.safetensors", "pt"):
            pass
        texts = [(checkpoint / name).read_bytes() for name in ("trainer_state.json", f"{kind}config.json")]
    except (OSError, SafetensorError):
        return False
    archives = (checkpoint / name for name in ("optimizer.pt", "scheduler.pt"))
    return all(text.rstrip().endswith(b"}") for text in texts) and all(map(zipfile.is_zipfile, archives))
