"""Carries the user's objects, modules and settings to a clean worker, as they are when a pass begins.

Theory of operation

A clean worker is a Python process that has never run the user's script. To behave as the user's process would, it needs
four things, and `capture.pack` collects them in this order:

1. The pipeline, as a pickle (`pickler.py`). The script's functions and classes go by value. Large arrays are lifted out
   into one shared mapping (`shared_arrays.py`). Open files are opened again, and what processes share stays shared
   (`handles.py`).
2. The state of the user's own modules. The worker imports them itself, but the program may since have changed any
   global. Each module is described (`module_state.py`), and the worker replaces what differs from its own
   (`module_restorer.py`).
3. What the program did to installed libraries: patches (`patches.py`), well-known settings (`settings.py`,
   `log_settings.py`), and imports that were made for their effect (`plugins.py`).
4. The random generators that all of this holds, each with a name that is the same in every process.

In the worker, `rebuilding.Rebuilder` undoes that. It imports only what unpickling needs, and gives every other module
its state if and when a task imports it.

The rules throughout:

- A worker gets all or is told. If the pipeline itself can't be pickled, the pass doesn't begin. If a global can't, the
  worker has a `Missing` in its place, which raises on use (`missing.py`).
- What is unchanged stays as the worker imported it, so that objects which are compared by identity keep theirs.
- Taking a snapshot does no harm to the user's objects, and a worker's copy never runs their `__del__`.
- A worker serves many snapshots, and forgets at each what its tasks changed during the last.

Every pass takes a snapshot, so what has not changed must be cheap. Arrays are hashed, and written only where they
differ. Code is described again, and libraries are searched again, only when a stamp has moved
(`introspection/changes.py`).

The other files, by the part that they serve:

- Any pickle: `plain.py` tells plain data, `sentinels.py` what is compared by identity, and `views.py` the windows over
  one array. `packed.py` is for long lists, `sealed.py` for a cache in memory, and `script_classes.py` for the classes
  that a worker may look up by name.
- What is open or shared: `open_files.py`, `mappings.py`, `sharing.py` and `registered.py`. The last three borrow from
  the user's process (`lending.py`), which also serves the locks and queues (`synchronization.py`).
- The user's modules: `descriptions.py` is the form that their state travels in, and `members.py` reads and writes their
  parts. `unchanged.py`, `first_use.py` and `left_out.py` each answer one question about a global.
- Libraries: `assignments.py` finds more patches, and `loguru_settings.py` is one entry of the table of settings. What
  the frameworks need is with their adapters (`feedline/frameworks.py`).
"""
