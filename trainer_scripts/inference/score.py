"""The `score` command: pseudo-log-likelihood (Salazar et al., 2020)."""

import itertools
import math
from argparse import Namespace
from collections.abc import Iterator

from tokenization.errors import printable
from tokenization.tables.columns import Columns
from tokenization.tables.writers import json_line
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_config
from ..cli.rows import RowStream
from ..tasks.encoding import TextEncoder, windows
from ..tasks.reader import WholeTexts
from .batching import load_for_inference
from .likelihood import Query, log_probabilities

# A row costs a pass for each of its tokens, so fewer go by between results than in `predict`.
CHUNK_ROWS = 32


def run(options: Namespace) -> None:
    config, reader = load_config(options.model), WholeTexts()
    encoder = TextEncoder(load_tokenizer(options.model), config)
    table, columns = reader.open(options.file, Columns(options.text), options.encoding, "predict")
    rows = RowStream(reader, table, columns)
    model = load_for_inference(options, "ForMaskedLM")
    for chunk in rows.chunks(CHUNK_ROWS):
        texts = [inputs[0] if inputs else "" for _, inputs in chunk]
        encoded = [encoder.encode(text).ids for text in texts]
        terms = log_probabilities(model, (query for ids in encoded for query in _each_masked(ids, encoder)))
        for (row, _), text, ids in zip(chunk, texts, encoded, strict=True):
            total = math.fsum(itertools.islice(terms, len(ids)))
            added = {
                "pseudo_log_likelihood": total if ids else None,
                "pseudo_perplexity": math.exp(-total / len(ids)) if ids else None,
                "tokens": len(ids),
            }
            shown = f"{total:.4f}\t{printable(' '.join(text.splitlines()), chr(9))}" if ids else ""
            line = json_line(rows.with_added(row, added)) if options.json else shown
            print(line, file=options.stdout, flush=True)
    rows.warn(0, encoder.max_length)


def _each_masked(ids: list[int], encoder: TextEncoder) -> Iterator[Query]:
    """The text once for each token, with that token masked. A long text is covered by windows."""
    for seen, owned in windows(len(ids), encoder.max_length - 2):
        for place in owned:
            masked = [*ids[seen.start : place], encoder.mask, *ids[place + 1 : seen.stop]]
            yield Query(encoder.joined(masked), 1 + place - seen.start, ids[place])
