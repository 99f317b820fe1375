"""Looks at the user's modules, code and objects without running any of them.

That rule matters because a look must change nothing: a property may open a file, and a lazy module's `__getattr__` may
import a framework. So this code says `issubclass(type(obj), ...)` and not `isinstance`, which asks a proxy for its
`__class__`, and it reads `__dict__` past `__getattribute__`.

- `modules.py` tells the user's modules from installed ones, and `origins.py` remembers their source.
- `code.py` says what a function refers to, and `objects.py` has the one walk over objects.
- `pickle_walk.py` is the exception to the rule. It asks objects how they pickle, to see what a copy would hold.
- `changes.py` tells cheaply that nothing has changed since the last look, and `spying.py` hears calls.
"""
