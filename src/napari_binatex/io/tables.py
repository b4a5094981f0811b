"""Tables as CSV files."""

from typing import Any

import pandas as pd

from .file_access import PathLike
from .output import open_output


def write_table(path: PathLike, table: pd.DataFrame, *, overwrite: bool = False) -> None:
    """Write `table` as CSV, escaping text that a spreadsheet would evaluate as a formula."""
    escaped = table.rename(columns=escape_formula)
    for index, dtype in enumerate(escaped.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            values = [escape_formula(value) for value in escaped.iloc[:, index]]
            escaped.isetitem(index, pd.array(values, object))
    with open_output(path, overwrite=overwrite) as file:
        escaped.to_csv(file, index=False)


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
