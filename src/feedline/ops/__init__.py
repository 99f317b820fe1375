"""The operators, one to a file: what each holds, and the indexed and sequential nodes that carry it out.

`base.py` says what an operator is, and how to add one. Nothing is imported here, so a worker loads only the operators
that it runs.
"""
