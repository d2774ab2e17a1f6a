"""The default tokenizer against one that ends a word at each combining mark, as GPT-2's pattern does.

Each FILE gives the tokens a word of its last tenth, under vocabularies that are learned from the rest. Each text in
the folder of translations gets a small vocabulary of its own, and must come back whole, in no more tokens.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenization.bpe import train_tokenizer
from tokenization.literal import literal_encoder
from trainer_scripts.pretraining.recipes import FAST_SMALL

SMALL_VOCAB_SIZE = 1000


class Text(str):
    def shuffled_passages(self) -> Iterator[str]:
        yield self


def count_tokens(learned: str, counted: str, vocab_size: int) -> tuple[int, int]:
    """With marks cut off, and by default."""
    counts = []
    for keeping_marks in (False, None):
        encoder = literal_encoder(train_tokenizer(Text(learned), vocab_size, keeping_marks))
        lines = counted.splitlines()
        ids = [encoding.ids for encoding in encoder.encode_batch_fast(lines)]
        if encoder.decode_batch(ids) != lines:
            sys.exit(f"error: the text that opens with {counted[:40]!r} does not come back whole.")
        counts.append(sum(map(len, ids)))
    return counts[0], counts[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.marks", description=__doc__)
    parser.add_argument("translations", type=Path, help="a folder of .txt files in UTF-8")
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE")
    options, ratios = parser.parse_args(), {}
    for file in options.files:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        learned, counted = ("\n".join(part) for part in (lines[: -len(lines) // 10], lines[-len(lines) // 10 :]))
        cut, kept = (count / len(counted.split()) for count in count_tokens(learned, counted, FAST_SMALL.vocab_size))
        print(f"{file.name}: {kept:.2f} tokens a word against {cut:.2f}, or {kept / cut:.2f} as many", flush=True)
    for file in sorted(options.translations.glob("*.txt")):
        if (text := file.read_text(encoding="utf-8-sig")).strip():
            cut, kept = count_tokens(text, text, SMALL_VOCAB_SIZE)
            ratios[file.stem] = kept / cut
    changed = sorted((ratio, name) for name, ratio in ratios.items() if ratio != 1)
    print(f"All {len(ratios)} come back whole. {sum(x < 1 for x, _ in changed)} are shorter.")
    print(f"{sum(x > 1 for x, _ in changed)} are longer.", ", ".join(f"{name} {x:.3f}" for x, name in changed))


if __name__ == "__main__":
    main()
