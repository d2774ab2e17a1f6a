"""The layout of `pretrain --out DIR`, and the record that ties a folder to one run."""

import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenization.errors import InputError
from tokenization.folders import check_unused, emptied, flush, locked, read_record, write_record

from .plan import Plan, flag
from .results import say

FORMAT_VERSION = 1
CONTENT_DIFFERS = {
    "corpus": "the corpus has other content",
    "tokenizer": "the tokenizer is another",
    "start_from": "--from gives other starting weights",
}


@dataclass
class RunRecord:
    requested: dict[str, Any]
    plan: Plan
    data_digest: str | None = None  # Of the blocks, which another release might cut differently.
    steps: int | None = None
    results: dict[str, Any] | None = None
    files: list[str] | None = None  # What the finished model consists of.

    def differences(self, requested: dict[str, Any], plan: Plan) -> list[str]:
        """A flag differs only if it was typed differently and that makes a difference."""
        was, now = self.plan.settings(), plan.settings()
        return [
            CONTENT_DIFFERS.get(name)
            or f"{flag(name)} was {_shown(self.requested.get(name), was.get(name))} "
            f"and is now {_shown(requested.get(name), now.get(name))}"
            for name in dict.fromkeys([*self.requested, *requested])
            if self.requested.get(name) != requested.get(name) and was.get(name) != now.get(name)
        ]


def _shown(typed: object, resolved: object) -> str:
    return str(typed) if typed is not None else "not given" if resolved is None else f"{resolved} by default"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / "_work"
        self.data = self.work / "data"
        # `Trainer` writes a checkpoint here, and it moves to `path` only when whole.
        self.trainer_output = self.work / "saving"
        self._record = self.work / "run.json"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        created = not self.path.exists()
        if not self._record.exists():
            check_unused(self.path, allowed={"_work"})
        with locked(self.work / "lock", self.path):
            try:
                emptied(self.trainer_output)
                yield
            finally:
                shutil.rmtree(self.trainer_output, ignore_errors=True)
                if not self._record.exists() and not self.data.exists():
                    shutil.rmtree(self.path if created else self.work, ignore_errors=True)

    def read(self) -> RunRecord | None:
        if not self._record.exists():
            return None
        fields = read_record(self._record, FORMAT_VERSION)
        try:
            return RunRecord(**{**fields, "plan": Plan(**fields["plan"])})
        except (KeyError, TypeError):
            raise InputError(f"{self._record} is damaged. Restore it, or start in a new folder.") from None

    def write(self, record: RunRecord) -> None:
        write_record(self._record, FORMAT_VERSION, asdict(record))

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

    def adopt_checkpoint(self, step: int, keep: int) -> None:
        """Move the checkpoint that `Trainer` just wrote into place, and only then prune."""
        name = f"checkpoint-{step}"
        flush(self.trainer_output / name)
        self._discard(self.path / name)
        (self.trainer_output / name).rename(self.path / name)
        if keep > 0:
            for old in self.checkpoints()[:-keep]:
                self._discard(old)

    def _discard(self, checkpoint: Path) -> None:
        if checkpoint.exists():  # Moved first, so that a kill cannot leave half of it under its own name.
            shutil.rmtree(checkpoint.rename(self.trainer_output / "discarded"))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _is_whole(checkpoint: Path) -> bool:
    """Ours always are. This catches one that a copy or a failing disk has cut short."""
    try:
        with safe_open(checkpoint / "model.safetensors", "pt"):
            pass
        texts = [(checkpoint / name).read_bytes() for name in ("trainer_state.json", "config.json")]
    except (OSError, SafetensorError):
        return False
    archives = (checkpoint / name for name in ("optimizer.pt", "scheduler.pt"))
    return all(text.rstrip().endswith(b"}") for text in texts) and all(map(zipfile.is_zipfile, archives))
