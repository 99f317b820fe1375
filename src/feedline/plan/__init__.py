"""`Pipeline`, which is a tree of operators, and the compiler that makes a plan of it for each pass.

- `pipeline.py` and `combining.py` are what users call. They build the tree, from the operators in `ops/`.
- `compiler.py` lowers a tree into a `Plan`, which the engine runs.
- `tree.py` walks a tree, and builds altered copies of it.
- `resharding.py` builds the pipeline for the rest of an epoch, when the number of ranks has changed.
- `observing.py` has the rules by which `feedline check` sees all of the data once.
- `adapting.py` has the operators that only the adapters for torch, Keras and tf.data need.
"""
