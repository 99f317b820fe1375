"""The pickler that both directions share: the user's code on its way out, and results on their way back.

`pickler.py` has the class, a subclass of cloudpickle's. The other files are the rules that it adds: for functions, for
`functools.lru_cache`, and for objects with a `__del__`. `ipc/codec.py` subclasses it for results, and
`snapshot/pickler.py` for snapshots.
"""
