"""`.cache()`: elements that are computed once, kept in memory or on disk, and never served when they are stale.

Before a pass takes its snapshot, `filling.tables_for` finds a table for each cache in the plan. A table is used only if
it passes three tests, each of which sees what the one before cannot:

1. *The key* (`key.py`) is a digest of all that comes before the cache: the operators' arguments, the user's bytecode
   (`code.py`) and the values that it refers to (`reach.py`, `fingerprint.py`). It holds no name from inside feedline.
2. *The inputs* (`inputs.py`) are the files, environment variables and modules that those values name
   (`named_files.py`), or that the code was seen to read while the table was filled (`reads.py`).
3. *A spot check* (`folder.py`) computes a few elements of a stored file again, and compares their checksums.

Otherwise the plan before the cache is run on the loader's own workers (`computing.py`), which refuses code that draws
at random. The elements become records (`records.py`) in shared memory (`memory.py`) or in a file (`disk.py`), and the
pass reads that table as a source (`table.py`). A failed sample is never stored: each pass tries it again.
"""
