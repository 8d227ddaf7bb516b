"""A trial's `result.json` and `progress.csv`, with one row for each iteration even if it was trained twice."""

import csv
import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ray.tune.utils import flatten_dict
from ray.tune.utils.util import SafeFallbackEncoder

from rllib_restore_fix.redaction import is_secret_key, redact
from rllib_restore_fix.storage.commit import write_atomically
from rllib_restore_fix.storage.location import Location

RESULT_FILE, PROGRESS_FILE = "result.json", "progress.csv"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# As JSON, a video takes tens of megabytes in each row, and every resume and upload reads the entire file.
_MAX_ARRAY_SIZE = 100_000
# The default `csv.field_size_limit()`, above which Python's reader rejects the file.
_MAX_CELL_LENGTH = 131_072


def read_rows(directory: Location) -> list[dict[str, Any]]:
    """Return the rows of `result.json`, without truncated lines and without rows that a restore has superseded."""
    file = directory / RESULT_FILE
    if not file.exists():
        return []
    rows: list[dict[str, Any]] = []
    for line in file.read_bytes().splitlines():
        try:
            row = json.loads(line)
            while rows and rows[-1]["training_iteration"] >= row["training_iteration"]:
                rows.pop()
        except (ValueError, KeyError, TypeError):
            continue
        rows.append(row)
    return rows


def has_unrelated_logs(directory: Location) -> bool:
    """Return whether another program has written a file with the name of one of the two logs to `directory`."""
    if not (directory / RESULT_FILE).exists():
        return (directory / PROGRESS_FILE).exists()
    content = (directory / RESULT_FILE).read_bytes()
    # A kill can truncate the first row before that key.
    is_truncated_row = content.startswith(b'{"') and not content.rstrip().endswith(b"}")
    return bool(content) and b'"training_iteration"' not in content and not is_truncated_row


def convert_to_row(result: dict[str, Any]) -> dict[str, Any]:
    """Return `result` as JSON values. An array of more than `_MAX_ARRAY_SIZE` elements becomes a description."""
    return dict(json.loads(json.dumps(result, cls=_RowEncoder)))


def redact_flat_value(flat_key: str, value: object) -> object:
    """Redact the value of a flattened key such as "env_config/auth/user", any part of which may name a secret."""
    return redact(value, next(filter(is_secret_key, flat_key.split("/")), None))


class _RowEncoder(SafeFallbackEncoder):
    def default(self, value: object) -> object:
        if isinstance(value, np.ndarray) and value.size > _MAX_ARRAY_SIZE:
            return f"<{value.dtype} array of shape {value.shape}>"
        return super().default(value)


class ResultLog:
    """Writes both files in a local directory.

    Secrets are redacted in `progress.csv` only: Tune's `Result` reads a trial's config from `result.json`.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._columns: dict[str, None] = {}
        self._has_partial_row = False

    def replace_rows(self, rows: list[dict[str, Any]]) -> None:
        """Replace the content of each file atomically."""
        content = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        write_atomically(Location.resolve(self._directory / RESULT_FILE), content)
        self._write_csv(rows)

    def append_row(self, row: dict[str, Any]) -> None:
        """Append `row` to both files, first removing what a failed call may have left."""
        if self._has_partial_row:
            self.replace_rows(read_rows(Location.resolve(self._directory)))
        self._has_partial_row = True
        with (self._directory / RESULT_FILE).open("a", encoding="utf-8") as stream:
            print(json.dumps(row), file=stream, flush=True)
            # The row must be durable before this iteration's checkpoint is. The CSV file can be rebuilt from it.
            os.fsync(stream.fileno())
        cells = _format_cells(row)
        if cells.keys() <= self._columns.keys():
            with (self._directory / PROGRESS_FILE).open("a", encoding="utf-8", newline="") as stream:
                csv.DictWriter(stream, self._columns).writerow(cells)
        else:
            # There are new columns: RLlib reports a learner's metrics only after the warm-up.
            self._write_csv(read_rows(Location.resolve(self._directory)))
        self._has_partial_row = False

    def _write_csv(self, rows: Iterable[dict[str, Any]]) -> None:
        table, text = list(map(_format_cells, rows)), io.StringIO(newline="")
        self._columns = dict.fromkeys(column for cells in table for column in cells)
        if table:
            header = {column: _escape_formula(column) for column in self._columns}
            csv.DictWriter(text, self._columns).writerows([header, *table])
        write_atomically(Location.resolve(self._directory / PROGRESS_FILE), text.getvalue().encode())


def _format_cells(row: dict[str, Any]) -> dict[str, object]:
    metrics = flatten_dict({key: value for key, value in row.items() if key != "config"}, delimiter="/")
    return {column: _format_cell(column, value) for column, value in metrics.items()}


def _format_cell(column: str, value: object) -> object:
    if value == "null":  # Tune's JSON encoder writes this for NumPy's NaN.
        return "nan"
    if isinstance(value, list) and len(str(value)) > _MAX_CELL_LENGTH:
        return f"<list of length {len(value)}>"
    # Numbers are metrics even under a name such as "loss_per_token".
    if isinstance(value, str) or (isinstance(value, list) and not all(isinstance(item, int | float) for item in value)):
        return _escape_formula(redact_flat_value(column, value))
    return value


def _escape_formula(value: object) -> object:
    """Quote text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value
