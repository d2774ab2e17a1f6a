"""An annotator's verdicts, which Prodigy writes beside each row and span. What was turned down is no label."""

import unicodedata
from dataclasses import replace
from typing import Any

from tokenization.errors import InputError

from .columns import Columns, as_structure, find_column, is_blank, normalized_name
from .table import SAMPLE_ROWS, Row, Table

VERDICT = "answer"
TURNED_DOWN = {"reject", "ignore"}
LEAST_SHARE = 0.25  # Of a column's values that are verdicts, for it to be one of verdicts.


def accepted(table: Table, columns: Columns, labels_are_spans: bool) -> Table:
    """The labelled table, held in memory, without the rows and spans that were turned down. A warning counts them.

    If `labels_are_spans`, a row whose spans are all turned down has no entity. Any other such row has no known label.
    """
    rows, column = list(table.rows()), find_column(table, VERDICT) or VERDICT
    has_verdicts = column not in columns.names() and _holds_verdicts(rows, column)
    kept, lost_rows, lost_spans = list[Row](), list[Row](), list[Row]()
    for row in rows:
        is_lost = has_verdicts and _verdict(row.values, column) in TURNED_DOWN
        for label in [] if is_lost else columns.label or []:
            spans = as_structure(row.values.get(label))
            if isinstance(spans, list) and (count := sum(map(_is_turned_down, spans))):
                row = row._replace(values=row.values | {label: [x for x in spans if not _is_turned_down(x)]})
                lost_spans += [row] * count
                is_lost = count == len(spans) and not labels_are_spans
        (lost_rows if is_lost else kept).append(row)
    if not kept:
        raise InputError(
            f"{table.source}: each row was rejected or ignored, as its {column!r} says. Give accepted rows."
        )
    for what, lost in [("row", lost_rows), ("span", lost_spans)]:
        if lost:
            table.warnings.append(
                f"{len(lost):,} {what}(s) are not accepted and are left out, the first at {lost[0].line}."
            )
    return replace(table, rows=lambda: iter(kept), sample=kept[:SAMPLE_ROWS], column_rows=None)


def _holds_verdicts(rows: list[Row], column: str) -> bool:
    """Whether a column is one of verdicts. A stray "reject" among other answers is none, and the reverse is refused."""
    filled = [row for row in rows if _verdict(row.values, column)]
    others = [row for row in filled if _verdict(row.values, column) not in ("accept", *TURNED_DOWN)]
    if len(filled) - len(others) <= LEAST_SHARE * len(filled):
        return False
    if others:
        raise InputError(
            f"{others[0].place}: has {str(others[0].values[column])[:40]!r} in column {column!r}, where other rows "
            "have an annotator's verdict. Write accept, reject or ignore, or rename the column."
        )
    return True


def _verdict(values: dict[str, Any], name: str) -> str:
    return "" if is_blank(value := values.get(name)) else normalized_name(unicodedata.normalize("NFKC", str(value)))


def _is_turned_down(span: object) -> bool:
    return isinstance(span, dict) and _verdict(span, VERDICT) in TURNED_DOWN
