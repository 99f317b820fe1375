"""Samples and batches as data: their structure, their copies, their columns, and how they are collated.

- `structure.py` is the one tree walk, and `spec.py` checks an element against a spec with it.
- `copying.py` makes a sample safe from the code that made it, and `uncopied.py` watches what can't be copied.
- `columns.py` holds many samples as a few arrays, and `collecting.py` builds such a column a sample at a time.
- `collate.py` makes a batch of a column, with `stacking.py` and `padding.py` for each leaf. `unbatching.py` undoes it.
- `packing.py` has token sequences as columns, and the packed rows that are built from them.
- `failures.py` is what travels in a failed sample's place, and `memory.py` is where a batch's arrays come from.
- `tables.py` and `pandas_samples.py` are for other libraries' tables.
"""
