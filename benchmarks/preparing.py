"""Time `tokenizer` and `prepare` on large input, and measure their memory. Linux only.

    python benchmarks/preparing.py FOLDER_OF_TEXT --megabytes 100 1000

The input is made from copies of the folder's files and removed afterwards. Each copy respells some word
endings, so that the number of distinct words keeps growing, as it does in a real corpus.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import string
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from tokenization.paragraphs import Paragraphs
from trainer_scripts.files.lines import read_lines

REFERENCE_CHARACTERS = 100_000_000


def make_input(source: Path, folder: Path, size: int) -> int:
    folder.mkdir()
    written = 0
    for ending in map("".join, itertools.product(string.ascii_lowercase, repeat=2)):
        for number, file in enumerate(sorted(source.glob("*.txt"))):
            text = re.sub(r"(?<=\w{4})[sdgy]\b", ending, file.read_text(encoding="utf-8"))
            written += (folder / f"{ending}-{number}.txt").write_bytes(text.encode())
            if written >= size:
                return written
    raise SystemExit(f"{source} has too little text in .txt files to make {size:,} bytes.")


def run_command(arguments: list[str], results: Connection) -> None:
    from trainer_scripts import prepare, train_tokenizer
    from trainer_scripts.cli.parser import build_parser

    keywords = vars(build_parser().parse_args(arguments))
    work = train_tokenizer if keywords.pop("command") == "tokenizer" else prepare
    del keywords["json"]
    started = time.perf_counter()  # After the imports, which the reference does not pay for either.
    work(*keywords.pop("corpus"), **keywords)
    results.send(time.perf_counter() - started)


def run_reference(arguments: list[str], results: Connection) -> None:
    """The tokenizer's quickest batch call, on all cores, on paragraphs that are already in memory."""
    from tokenizers import Tokenizer

    tokenizer, seconds, size = Tokenizer.from_file(f"{arguments[1]}/tokenizer.json"), 0.0, 0
    for file in sorted(Path(arguments[0]).iterdir()):
        paragraphs = "".join(Paragraphs("file").of_lines(read_lines(file, None))).strip().split("\n")
        started = time.perf_counter()
        tokenizer.encode_batch_fast(paragraphs, add_special_tokens=False)
        seconds, size = seconds + time.perf_counter() - started, size + file.stat().st_size
        if size >= REFERENCE_CHARACTERS:
            break
    results.send(size / seconds)


def measure(arguments: list[object], reference: bool = False) -> tuple[float, float]:
    """What a fresh process reports, and the peak gigabytes of it and its workers, mapped files aside."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe()
    child = context.Process(
        target=run_reference if reference else run_command, args=(list(map(str, arguments)), sender)
    )
    child.start()
    peak = 0
    while child.is_alive():
        peak = max(peak, sum(anonymous_bytes(psutil.Process(child.pid))))
        child.join(0.5)
    if child.exitcode:
        raise SystemExit(f"{arguments[0]} failed.")
    return receiver.recv(), round(peak / 1e9, 2)


def anonymous_bytes(parent: psutil.Process) -> Iterator[int]:
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(OSError, IndexError):  # It has just ended.
            yield 1024 * int(re.findall(r"Pss_Anon:\s+(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a folder of UTF-8 .txt files")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            text, tokenizer, blocks = (Path(scratch, name) for name in ("text", "tokenizer", "blocks"))
            size = make_input(options.source, text, megabytes * 10**6)
            learning, learning_memory = measure(["tokenizer", text, "--out", tokenizer])
            rate, _ = measure([text, tokenizer], reference=True)
            preparing, preparing_memory = measure(["prepare", text, "--tokenizer", tokenizer, "--out", blocks])
        figures = {
            "megabytes": round(size / 1e6),
            "tokenizer": f"{learning:.1f} s, {learning_memory} GB",
            "prepare": f"{preparing:.1f} s, {preparing_memory} GB, {size / preparing / 1e6:.2f} MB/s",
            "encode_batch_fast": f"{rate / 1e6:.2f} MB/s",
            "share": round(size / preparing / rate, 2),
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
