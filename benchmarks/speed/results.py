"""The output folder. Each race is stored as it ends, so that the table can be filled by several runs."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from .options import INFERENCE, PRECISIONS, TRAINING
from .race import Entry, Race
from .report import draw, memory_line, table


class Results:
    def __init__(self, folder: Path, conditions: list[str]) -> None:
        self.folder, self.conditions = folder, conditions
        folder.mkdir(parents=True, exist_ok=True)

    def add_race(self, name: str, race: Race) -> str:
        race = replace(race, title=", ".join([race.title, *self.conditions]))
        self._write(name, race.precision, asdict(race))
        return table([race])

    def add_memory(self, title: str, precision: str, peak_bytes: dict[str, int]) -> str:
        title = ", ".join([title, *self.conditions, precision])
        self._write("memory", precision, {"title": title, "peak_bytes": peak_bytes})
        return memory_line(title, peak_bytes)

    def publish(self) -> str:
        """Writes speed.md and speed.png, and returns the first. The chart leaves unusual conditions out if it can."""
        stems = [f"{name}-{precision}" for names in (INFERENCE, TRAINING) for precision in PRECISIONS for name in names]
        usual, unusual = (
            [_stored(file) for stem in stems for file in sorted(self.folder.glob(f"{stem}{ending}"))]
            for ending in (".json", "-*.json")
        )
        memories = [memory_line(**json.loads(file.read_text())) for file in sorted(self.folder.glob("memory-*.json"))]
        text = "\n".join([*(table(races) for races in (usual, unusual) if races), *memories])
        (self.folder / "speed.md").write_text(text)
        if usual or unusual:
            draw(usual or unusual, self.folder / "speed.png")
        return text

    def _write(self, name: str, precision: str, fields: dict[str, object]) -> None:
        stem = "-".join([name, precision, *self.conditions]).replace(" ", "-")
        (self.folder / f"{stem}.json").write_text(json.dumps(fields))


def _stored(file: Path) -> Race:
    fields = json.loads(file.read_text())
    return Race(**{**fields, "entries": {name: Entry(**entry) for name, entry in fields["entries"].items()}})
