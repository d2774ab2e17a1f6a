"""Everything the first process does before training: check the request against the folder, and prepare data."""

from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from tokenization.corpus.prepared import is_prepared, load_prepared, write_prepared
from tokenization.corpus.sources import Corpus, find_corpus
from tokenization.corpus.text import Reading, read_corpus
from tokenization.folders import move_into_place, new_staging, scratch_beside, vacate

from ..checkpoints.upload import check_can_upload
from ..results import list_fields, say
from ..runs.folder import RunFolder
from ..runs.record import RunRecord, read_run_record
from .plan import DATA_SETTINGS, Plan, given_tokenizer, make_plan, requested_settings
from .prepare import learn_tokenizer


def set_up(
    options: Namespace, fields: dict[str, Any], folder: RunFolder, processes: int
) -> tuple[RunRecord[Plan], Path]:
    """The run's record, new or resumed, and the folder of its prepared data."""
    given = Path(options.corpus[0])
    prepared = load_prepared(given) if len(options.corpus) == 1 and is_prepared(given) else None
    corpus = None if prepared else find_corpus(options.corpus)
    tokenizer = given_tokenizer(options, prepared)
    digest = prepared.report["digest"] if prepared else corpus.digest() if corpus else ""
    plan = make_plan(options, fields, digest, tokenizer, prepared, processes)
    record = RunRecord(requested_settings(options, fields, plan), plan)

    earlier = read_run_record(folder, Plan)
    if earlier and earlier.is_resumed_by(record, folder, " (with --from {} to build on its weights)"):
        record = replace(earlier, plan=replace(earlier.plan, start_from=plan.start_from))
    if options.push_to_hub and not options.dry_run:
        check_can_upload(options.push_to_hub, fields)
    if corpus is None or record.results:
        return record, given

    same_data = earlier and all(getattr(earlier.plan, name) == getattr(record.plan, name) for name in DATA_SETTINGS)
    if not (same_data and is_prepared(folder.data)):
        _prepare(corpus, record, tokenizer, folder)
    return record, folder.data


def _prepare(
    corpus: Corpus, record: RunRecord[Plan], tokenizer: PreTrainedTokenizerBase | None, folder: RunFolder
) -> None:
    plan = record.plan
    staging, reading = new_staging(folder.scratch), Reading(plan.text, plan.encoding, plan.document)
    with scratch_beside(staging) as scratch, closing(read_corpus(corpus, reading, scratch)) as text:
        tokenizer = tokenizer or learn_tokenizer(text, plan.vocab_size)[0]
        report = write_prepared(text, tokenizer, plan.max_length, plan.packing, staging, scratch)
    # In this order, a kill never leaves a record beside data that was made for another.
    vacate(folder.data, folder.scratch)
    record.write(folder)
    move_into_place(staging, folder.data, folder.scratch)
    say(list_fields({name: value for name, value in report.items() if name != "digest"}))
