"""Can a label be learned from one sentence that is hidden in a long text? With windows, and with truncation."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from tokenization.tokenizer_files import load_tokenizer
from trainer_scripts import finetune
from trainer_scripts.cli.process import keep_freed_memory

SUBJECTS = ["The committee", "Our landlord", "The bank", "A judge", "The council"]
OBJECTS = ["the application", "the contract", "our proposal", "the loan"]
VERBS = {"yes": ["approved", "accepted"], "no": ["rejected", "refused"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_documents", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prose", type=Path, help="a long text in UTF-8, to hide the sentences in")
    parser.add_argument("--tokens", type=int, default=3000)
    parser.add_argument("--rows", type=int, default=200, help="to train on, of a tenth of that length up to all of it")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--window", type=int, default=32, help="in tokens. Truncation keeps as many as the model takes")
    options, chance = parser.parse_args(), random.Random(0)
    words = options.prose.read_text(encoding="utf-8").split()
    longest = round(
        options.tokens * 5000 / len(load_tokenizer(options.model).tokenize(" ".join(words[:5000]), verbose=False))
    )

    def row(number: int, length: int, source: list[str]) -> dict[str, str]:
        start, label = chance.randrange(len(source) - length), list(VERBS)[number % 2]
        text, parts = source[start : start + length], (SUBJECTS, VERBS[label], OBJECTS)
        text.insert(chance.randrange(length), " ".join(map(chance.choice, parts)) + ".")
        return {"text": " ".join(text), "label": label}

    half = len(words) // 2
    train = [row(n, round(longest * 10 ** -chance.random()), words[:half]) for n in range(options.rows)]
    test = [row(n, longest, words[half:]) for n in range(100)]
    keep_freed_memory()
    for windows in (True, False):
        with tempfile.TemporaryDirectory() as out:
            started, length = time.perf_counter(), options.window if windows else None
            settings = {"windows": windows, "max_length": length, "epochs": options.epochs, "batch_size": 4}
            result = finetune(options.model, task="classify", train=train, eval=test, out=out, **settings)
            accuracy, seconds = result.as_json()["accuracy"], time.perf_counter() - started
            print(f"windows={windows}: accuracy {accuracy:.2f}, in {seconds:.0f} seconds with scoring", flush=True)


if __name__ == "__main__":
    main()
