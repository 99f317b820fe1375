"""`filters=`: the rows of a Parquet or Arrow file that are wanted, as Arrow works them out."""

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import require
from feedline.order.permutation import Positions

_ROW = "feedline's row number"
_FORM = 'filters must be a list such as [("year", ">=", 2020)], a list of such lists, or an expression of pyarrow'


class Filters:
    """It holds the expression as bytes, since no object of pyarrow's is sent to a worker."""

    def __init__(self, filters: Any) -> None:
        if isinstance(filters, require("pyarrow.compute", "parquet").Expression):
            expression, self.text = filters, str(filters)
        else:
            try:
                clauses = [filters] if isinstance(filters[0][0], str) else filters
                clauses = [[(name, sign, _in_order(value)) for name, sign, value in clause] for clause in clauses]
                expression = require("pyarrow.parquet", "parquet").filters_to_expression(clauses)
                self.text = repr(clauses)
            except (TypeError, ValueError, LookupError) as error:
                raise ValueError(f"{_FORM}, not {filters!r} ({error})") from None
        self._pickled = pickle.dumps(expression)

    def __getstate__(self) -> dict[str, Any]:
        return {"text": self.text, "_pickled": self._pickled}

    def key_values(self) -> list[object]:
        return [self._pickled]  # its text may leave out the middle of a long list

    @functools.cached_property
    def expression(self) -> Any:
        return pickle.loads(self._pickled)

    def columns_in(self, schema: Any) -> list[str]:
        """Those that it reads, which an expression tells only by failing without them."""
        library = require("pyarrow", "parquet")
        names = [name for name in schema.names if name in self.text or not name.isidentifier()]
        fields = {name: schema.field(name) for name in names}
        try:
            library.schema(fields.values()).empty_table().filter(self.expression)
        except (library.ArrowException, TypeError) as error:
            raise ValueError(f"filters={self.text} doesn't fit the columns {schema.names}: {error}") from None
        needed = []
        for name in names:
            try:
                library.schema(fields[other] for other in names if other != name).empty_table().filter(self.expression)
            except library.ArrowException:
                needed.append(name)
        return needed

    def rows(self, table: Any, columns: Sequence[str], count: int) -> Positions:
        """Which of the table's `count` rows pass. `columns` are what `columns_in` gave."""
        library, arrays = require("pyarrow", "parquet"), {_ROW: np.arange(count)}
        for name in columns:
            is_coded = library.types.is_dictionary(table[name].type)  # Arrow can't test one in every way
            arrays[name] = table[name].cast(table[name].type.value_type) if is_coded else table[name]
        numbered = library.table(arrays)
        return np.sort(numbered.filter(self.expression)[_ROW].to_numpy())


def _in_order(value: Any) -> Any:
    """A set's order differs from run to run, and a saved state holds the text."""
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "biufU" else value
