"""The output folder. Each comparison is stored as it ends, so that the table can be filled by several runs."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from .options import INFERENCE, PRECISIONS, TRAINING
from .report import draw, mean_leads, table
from .rounds import Comparison, Entry


class Results:
    def __init__(self, folder: Path, conditions: list[str]) -> None:
        self.folder, self.conditions = folder, conditions
        folder.mkdir(parents=True, exist_ok=True)

    def add_comparison(self, name: str, comparison: Comparison) -> str:
        comparison = replace(comparison, conditions=self.conditions)
        self._write(name, comparison.precision, asdict(comparison))
        return table([comparison])

    def add_line(self, name: str, precision: str, finding: str) -> str:
        line = f"- {', '.join([precision, *self.conditions])}: {finding}"
        self._write(f"line-{name}", precision, {"line": line})
        return line

    def publish(self) -> str:
        """Writes speed.md and speed.png, and returns the first. The chart leaves unusual conditions out if it can."""
        stems = [f"{name}-{precision}" for names in (INFERENCE, TRAINING) for precision in PRECISIONS for name in names]
        usual, unusual = (
            [_stored(file) for stem in stems for file in sorted(self.folder.glob(f"{stem}{ending}"))]
            for ending in (".json", "-*.json")
        )
        lines = [json.loads(file.read_text())["line"] + "\n" for file in sorted(self.folder.glob("line-*.json"))]
        text = "\n".join(
            [
                *(table(comparisons) for comparisons in (usual, unusual) if comparisons),
                mean_leads(usual + unusual),
                *lines,
            ]
        )
        (self.folder / "speed.md").write_text(text)
        if usual or unusual:
            draw(usual or unusual, self.folder / "speed.png")
        return text

    def _write(self, name: str, precision: str, fields: dict[str, object]) -> None:
        stem = "-".join([name, precision, *self.conditions]).replace(" ", "-")
        (self.folder / f"{stem}.json").write_text(json.dumps(fields))


def _stored(file: Path) -> Comparison:
    fields = json.loads(file.read_text())
    return Comparison(**{**fields, "entries": {name: Entry(**entry) for name, entry in fields["entries"].items()}})
