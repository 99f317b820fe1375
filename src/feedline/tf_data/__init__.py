"""Turns passes into `tf.data` datasets. Both `feedline.keras` and `feedline.tensorflow` build on this.

`specs.py` finds the dataset's spec. `bridge.py` makes a dataset that reads a pass, and each element crosses into it as
the plain arrays of `leaves.py`.
"""
