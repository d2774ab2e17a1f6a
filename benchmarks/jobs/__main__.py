"""Time whole `predict` jobs, each a new process, against other runtimes. `make bench-jobs` runs this, on Linux."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median

from trainer_scripts.machine import threads

from ..arguments import at_least
from ..speed.worker import NO_TELEMETRY
from .report import OURS, Job, draw, table
from .serving import megabytes_together, seconds_to_serve

PEERS = {"ONNX Runtime": "onnx_runtime", "OpenVINO": "openvino", "CTranslate2": "ctranslate2"}
PRECISIONS, TUNINGS = ("fp32", "int8"), ("start", "rate")
LONG_JOB, SHORT_JOB_ROUNDS = 500, 9  # From this many rows, only the rate matters.
MOST_DIFFERENCE = {"fp32": 1e-4, "int8": 0.1}  # In the mean, from our probabilities.
# An installed program has its bytecode.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | NO_TELEMETRY


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("classifier", type=Path, help="a folder with a plain roberta classifier of base size")
    parser.add_argument("texts", type=Path, help="a text on each line, in UTF-8")
    parser.add_argument("--peers", metavar="PYTHON", help="the peers' interpreter (default: measure only `serve`)")
    parser.add_argument("--program", type=Path, default=Path(sys.executable).with_name(OURS), help="ours")
    parser.add_argument("--rows", type=at_least(1), nargs="+", default=[1, 100, 2000])
    parser.add_argument("--rounds", type=at_least(1), default=3, help=f"for one row, {SHORT_JOB_ROUNDS}")
    parser.add_argument("--out", type=Path, default=Path("build/jobs"), help="it keeps the converted models")
    options = parser.parse_args()
    for file in (options.classifier / "config.json", options.texts, options.program):
        if not file.is_file():
            parser.error(f"{file} is not a file")
    options.lines = options.texts.read_text(encoding="utf-8").splitlines()
    if len(options.lines) < max(options.rows):
        parser.error(f"{options.texts} has {len(options.lines):,} lines. Give more, or lower --rows")
    return options


def timed(command: list[object], out: Path) -> tuple[float, float, list[float]]:
    """A job's seconds, its peak MB, and the probability that it gives each row."""
    out.unlink(missing_ok=True)
    started = time.perf_counter()
    with out.with_suffix(".log").open("w") as log:
        process = subprocess.Popen([*map(str, command), out], stdout=log, stderr=log, env=ENVIRONMENT)
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"error: {' '.join(map(str, command))} failed. See {log.name}.")
    rows = map(json.loads, out.read_text(encoding="utf-8").splitlines())
    return seconds, usage.ru_maxrss * 1024 / 1e6, [row["probability"] for row in rows]


def compare(options: argparse.Namespace, model: Path, precision: str, rows: int) -> Job:
    """The contenders take turns. Each peer runs with each of its tunings, and its best one counts."""
    (source := options.out / "in.txt").write_text("\n".join(options.lines[:rows]) + "\n", encoding="utf-8")
    (first := options.out / "first.txt").write_text(f"{options.lines[0]}\n", encoding="utf-8")
    commands: dict[tuple[str, str], list[object]] = {(OURS, ""): [options.program, "predict", model, source, "--out"]}
    script = [options.peers, Path(__file__).with_name("peer.py")]
    for name, runtime in PEERS.items():
        for tuning in [*TUNINGS[rows >= LONG_JOB :], *["streams"] * (runtime == "openvino" and rows > 1)]:
            commands[name, tuning] = [*script, runtime, options.out / "models", precision, tuning, threads(), source]
    runs = {key: list[tuple[float, float, list[float]]]() for key in commands}
    for _ in range(SHORT_JOB_ROUNDS if rows == 1 else options.rounds):
        for key, command in commands.items():
            # One row first, so that its files are in the page cache, and OpenVINO's own cache is filled.
            timed([first if word == source else word for word in command], options.out / "out.jsonl")
            runs[key].append(timed(command, options.out / "out.jsonl"))
    job = Job(precision, rows, {}, {})
    for (name, _), found in runs.items():
        difference = fmean(abs(a - b) for a, b in zip(found[0][2], runs[OURS, ""][0][2], strict=True))
        if rows > 1 and difference > MOST_DIFFERENCE[precision]:
            sys.exit(f"error: {name} is off by {difference:.2g} in {precision}, so it does another job than ours.")
        seconds = [run[0] for run in found]
        job.seconds[name] = min(seconds, job.seconds.get(name, seconds), key=median)
        job.megabytes[name] = min([*(run[1] for run in found), job.megabytes.get(name, found[0][1])])
    return job


def main(options: argparse.Namespace) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    program, text = options.program, options.lines[0]
    starts = [seconds_to_serve(program, options.classifier, text) for _ in range(SHORT_JOB_ROUNDS)]
    one, two = (megabytes_together(program, options.classifier, text, count) for count in (1, 2))
    print(f"serve answers after {median(starts):.2f} s. One process takes {one:.0f} MB, and two take {two:.0f}.\n")
    if not options.peers:
        return
    models, jobs = {"fp32": options.classifier, "int8": options.out / "int8"}, []
    if not models["int8"].exists():
        subprocess.run([program, "export", options.classifier, "--to", "int8", "--out", models["int8"]], check=True)
    if not (options.out / "models/tokenizer.json").exists():
        arguments = options.classifier, options.texts, options.out / "models"
        subprocess.run([options.peers, "-m", f"{__package__}.conversion", *arguments], env=ENVIRONMENT, check=True)
    for precision in PRECISIONS:
        for rows in options.rows:
            jobs.append(compare(options, models[precision], precision, rows))
            print(table(jobs[-1:]).splitlines()[-1], file=sys.stderr)
    (options.out / "jobs.json").write_text(json.dumps(list(map(asdict, jobs))))
    draw(jobs, options.out / "jobs.png")
    print(table(jobs))


if __name__ == "__main__":
    main(parse())
