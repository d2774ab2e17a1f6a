"""The record that ties a folder to one run."""

from dataclasses import asdict, dataclass
from typing import Any, Generic, Protocol, TypeVar

from tokenization.errors import InputError

from ..checkpoints.older_formats import OlderRun, migrated_record, older_run
from ..checkpoints.provenance import FORMAT_VERSION
from ..files.folders import read_record, write_record
from .folder import RunFolder

CONTENT_DIFFERS = {
    "corpus": "the corpus has other content",
    "tokenizer": "the tokenizer is another",
    "start_from": "`start_from` gives other starting weights",
    "model": "`model` has other weights",
    "train": "`train` gives other rows",
    "eval": "`eval` gives other rows",
    "texts": "`texts` are others, or `eval` shares others with them, or the tokenizer is another",
}


class HasSettings(Protocol):
    def settings(self) -> dict[str, Any]: ...


P = TypeVar("P", bound=HasSettings)


@dataclass
class RunRecord(Generic[P]):
    requested: dict[str, Any]
    plan: P
    data_digest: str | None = None  # Of the token ids, which another release might cut differently.
    steps: int | None = None
    results: dict[str, Any] | None = None
    files: list[str] | None = None  # What the finished model consists of.
    chosen: dict[str, Any] | None = None  # What a few-shot run found before its first step.
    folds: list[Any] | None = None  # The logits of each fold that has been cross-validated so far.
    version: int = FORMAT_VERSION  # The format version under which the run began.

    @property
    def older(self) -> OlderRun | None:
        return older_run(self.version)

    def is_resumed_by(self, request: "RunRecord[P]", folder: RunFolder, hint: str = "") -> bool:
        """Whether `request` is this run again. If it is another, that is an error unless this one has no work to lose.

        `hint` ends that error, and has a {} for the folder of the latest weights.
        """
        if not (differences := self._differences(request.requested, request.plan)):
            if not folder.holds_model():  # If it was deleted, the checkpoints can make it again.
                self.results = None
            if self.results:
                folder.check_model(self.files or [])
            return True
        if not (self.results or folder.checkpoints()):
            return False
        raise InputError(
            f"{folder.path} holds a run with other settings: {'; '.join(differences)}. Repeat those to resume "
            f"it, or give another `out`{hint.format(folder.path if self.results else folder.checkpoints()[-1])}."
        )

    def _differences(self, requested: dict[str, Any], plan: P) -> list[str]:
        """The settings that were given differently, and that lead to another plan."""
        was, now = self.plan.settings(), plan.settings()
        return [
            CONTENT_DIFFERS.get(name)
            or f"`{name}` was {_shown(self.requested.get(name), was.get(name))} "
            f"and is now {_shown(requested.get(name), now.get(name))}"
            for name in dict.fromkeys([*self.requested, *requested])
            if self.requested.get(name) != requested.get(name) and was.get(name) != now.get(name)
        ]

    def write(self, folder: RunFolder) -> None:
        write_record(folder.record, FORMAT_VERSION, asdict(self))


def read_run_record(folder: RunFolder, plan_class: type[P]) -> RunRecord[P] | None:
    if not folder.record.exists():
        return None
    fields = read_record(folder.record, FORMAT_VERSION)
    try:
        fields = migrated_record(folder.record.name, fields)
        return RunRecord(plan=plan_class(**fields.pop("plan")), **fields)
    except (KeyError, TypeError):
        raise InputError(f"{folder.record} is damaged. Restore it, or start in a new folder.") from None


def _shown(typed: object, resolved: object) -> str:
    return str(typed) if typed is not None else "not given" if resolved is None else f"{resolved} by default"
