"""Byte-level BPE against WordPiece, script by script.

    python benchmarks/vocabularies.py UDHR

UDHR is a folder of UTF-8 texts, one for each language. The vocabularies are RoBERTa's and cased BERT's, both learned
from English, and multilingual BERT's.
"""

import argparse
import statistics
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

TOKENIZERS = {
    "RoBERTa, BPE": "FacebookAI/roberta-base",
    "BERT, WordPiece": "google-bert/bert-base-cased",
    "multilingual BERT, WordPiece": "google-bert/bert-base-multilingual-cased",
}


def script_of(text: str) -> str:
    """A letter's Unicode name starts with its script."""
    names = Counter(unicodedata.name(letter, "UNNAMED").split()[0] for letter in text if letter.isalpha())
    return names.most_common(1)[0][0].title().replace("Cjk", "Han") if names else "No letters"


def fit(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> str:
    """The medians over the texts of tokens a word, and of the share of characters lost in unknown tokens."""
    per_word, lost = [], []
    for text in texts:
        encoded = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        spans = [span for i, span in zip(encoded.ids, encoded.offsets, strict=True) if i == tokenizer.unk_token_id]
        per_word.append(len(encoded.ids) / len(text.split()))
        lost.append(sum(end - start for start, end in spans) / len(text.replace(" ", "")))
    return f"{statistics.median(per_word):.1f} | {statistics.median(lost):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    if not (files := sorted(parser.parse_args().folder.glob("*.txt"))):
        parser.error("that folder holds no .txt file")
    by_script = defaultdict(list)
    for file in files:
        if text := " ".join(file.read_text(encoding="utf-8-sig").split()):
            by_script["English" if file.stem == "eng" else script_of(text)].append(text)
    tokenizers = [AutoTokenizer.from_pretrained(name) for name in TOKENIZERS.values()]
    print("| script | texts |", " | ".join(f"{name}: tokens a word | unknown" for name in TOKENIZERS), "|")
    print("| --- " * (2 + 2 * len(TOKENIZERS)) + "|")
    for script, texts in sorted(by_script.items(), key=lambda item: (item[0] != "English", -len(item[1]), item[0])):
        print(f"| {script} | {len(texts)} |", " | ".join(fit(tokenizer, texts) for tokenizer in tokenizers), "|")


if __name__ == "__main__":
    main()
