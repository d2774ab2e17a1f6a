"""`shrink` on SST-2 beside baselines that use the labels, from a spreadsheet to a served student.

Each model has a folder in --out, so the same command goes on where it stopped.
"""

import argparse
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from trainer_scripts import Predictor, export, finetune, shrink
from trainer_scripts.cli.process import keep_freed_memory

from .finetuning.sets import sst2_rows
from .serving.__main__ import load
from .serving.servers import contenders, running

BASE, DISTILLED = "FacebookAI/roberta-base", "distilbert/distilroberta-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STAGES = ("shrink", "dropped", "distilroberta", "serve", "minilm")


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, options.out
        self.train, self.dev, self.teacher = (self.out / name for name in ("train.xlsx", "dev.xlsx", "teacher"))
        self.out.mkdir(parents=True, exist_ok=True)
        self.scored = sst2_rows(options.dev)
        self.scored["text"] = self.scored.text.str.strip()  # As our readers do, and a pipeline does not.
        if not self.train.exists():
            self.scored.to_excel(self.dev, index=False)
            rows = sst2_rows(options.train)
            rows.sample(options.rows, random_state=0).to_excel(self.train, index=False)
        self.accuracy = self.tuned(BASE, self.teacher, options.teacher_epochs)
        print(f"teacher: accuracy {self.accuracy:.4f}", flush=True)

    def tuned(self, model: str | Path, out: Path, epochs: int | None = None) -> float:
        result = finetune(
            model, task="classify", train=self.train, eval=self.dev, out=out, epochs=epochs, batch_size=32
        )
        return float(result.as_json()["accuracy"])

    def shrunk(self, layers: int | None, student: str | None = None) -> float:
        out, texts = self.out / f"student-{layers or 'minilm'}", self.options.texts or self.train
        result = shrink(
            self.teacher, texts, out=out, layers=layers, student=student, eval=self.dev, minutes=self.options.minutes
        )
        print(result)
        return float(result.as_json()["student"]["scores"]["accuracy"])

    def dropped(self, layers: int) -> float:
        """The lower layers of the pretrained model, which Sajjad et al. (2020) found best."""
        if not (start := self.out / f"lower-{layers}").exists():
            AutoModelForMaskedLM.from_pretrained(BASE, num_hidden_layers=layers).save_pretrained(start)
            AutoTokenizer.from_pretrained(BASE).save_pretrained(start)
        return self.tuned(start, self.out / f"dropped-{layers}")

    def report(self, name: str, make: Callable[[], float]) -> None:
        started, accuracy = time.perf_counter(), make()
        minutes = (time.perf_counter() - started) / 60
        print(f"{name}: accuracy {accuracy:.4f}, {accuracy / self.accuracy:.1%} kept, {minutes:.1f} min", flush=True)

    def serve(self, layers: int) -> None:
        """Over HTTP with 32 clients, against stock's pipeline in this process, on sorted batches. They take turns."""
        student, plain, texts = self.out / f"student-{layers}", self.out / "plain", list(self.scored.text)
        stock = pipeline(
            "text-classification", str(plain) if plain.exists() else export(self.teacher, to="roberta", out=plain).out
        )
        ours, theirs, right = [], [], 0
        with running(contenders(student.absolute(), None, "int8")["ours"], self.out) as server:
            load(server, texts[:32], 32)
            stock(texts[:32], batch_size=32)
            for part in (self.scored[turn::3] for turn in range(3)):
                time.sleep(0.5)  # The last contender's threads spin for a while.
                ours.append(len(part) / load(server, list(part.text), 32)[0])
                part, started = part.sort_values("text", key=lambda column: column.str.len()), time.perf_counter()
                found = stock(list(part.text), batch_size=32)
                theirs.append(len(part) / (time.perf_counter() - started))
                right += sum(guess["label"] == label for guess, label in zip(found, part.label, strict=True))
        accuracy = Predictor.from_pretrained(student, precision="int8").evaluate(self.dev).scores["accuracy"]
        leads = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        print(f"stock pipeline on the teacher: accuracy {right / len(texts):.4f}, {median(theirs):.1f} texts a second")
        print(f"{layers} layers, served in int8: accuracy {accuracy:.4f}, {median(ours):.1f} texts a second")
        print(f"the lead is {median(leads):.2f}x ({leads[0]:.2f} to {leads[-1]:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shrinking", description=__doc__)
    parser.add_argument("train", type=Path, help="SST-2's train.tsv")
    parser.add_argument("dev", type=Path)
    parser.add_argument("--rows", type=int, default=10_000, help="of train, with their labels (default: 10000)")
    parser.add_argument("--texts", type=Path, help="for the students (default: those rows)")
    parser.add_argument("--teacher-epochs", type=int, default=1)
    parser.add_argument("--layers", type=int, nargs="+", default=[6, 3])
    parser.add_argument("--minutes", type=float, help="for each student")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--out", type=Path, default=Path("build/bench-shrinking"))
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trainer_scripts").setLevel(logging.INFO)
    keep_freed_memory()
    study = Study(options)
    for layers in options.layers:
        if "shrink" in options.only:
            study.report(f"shrink to {layers} layers", partial(study.shrunk, layers))
        if "dropped" in options.only:
            study.report(f"the lower {layers} layers, fine-tuned", partial(study.dropped, layers))
        if "serve" in options.only:
            study.serve(layers)
    if "minilm" in options.only:
        study.report("shrink into MiniLM", partial(study.shrunk, None, MINILM))
        study.report("MiniLM, fine-tuned", lambda: study.tuned(MINILM, study.out / "minilm"))
    if "distilroberta" in options.only:
        study.report("distilroberta-base, fine-tuned", lambda: study.tuned(DISTILLED, study.out / "distilroberta"))


if __name__ == "__main__":
    main()
