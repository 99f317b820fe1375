"""What any pipeline needs if its code uses Keras 3 or tf_keras. `frameworks.py` says how the core comes to ask.

Keras pickles a layer as a saved model, which only names the user's classes and functions, so those travel beside it.
Its random ops are made to draw from the running task, as `randomness/diversions.py` explains.
"""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from feedline.errors import private
from feedline.frameworks import Framework
from feedline.introspection import modules
from feedline.introspection.objects import attributes, parts, reachable
from feedline.pickling.pickler import Reduced
from feedline.randomness.diversions import Diversion, Draws
from feedline.snapshot.settings import Setting, getter_and_setter

_SAVEABLE = "keras.src.saving.keras_saveable"
_SEED_GENERATORS = "keras.src.random.seed_generator"


class SpecialCases(Framework):
    def reduce(self, obj: Any) -> Reduced:
        """Keras's own pickle, to be loaded with the user's classes and functions in scope."""
        if getattr(type(obj).__reduce__, "__module__", None) != _SAVEABLE:
            return NotImplemented
        saving = sys.modules["keras"].saving
        custom = {}
        for each in _custom_objects(obj):
            custom[each.__name__] = custom[saving.get_registered_name(each)] = each
        load, arguments = obj.__reduce__()
        return _load, (load, arguments, custom)

    def settings(self) -> list[Setting]:
        found = [
            getter_and_setter(self.package, f"backend.{name}", f"backend.set_{name}")
            for name in ("floatx", "epsilon", "image_data_format")
        ]
        if self.package == "keras":
            found.append(Setting("keras.src.dtype_policies.dtype_policy", _read_policy, _write_policy))
        return found

    def diversions(self) -> list[Diversion]:
        if self.module.__version__.startswith("2."):  # it draws through TensorFlow
            return []
        return [
            Diversion(_SEED_GENERATORS, "SeedGenerator", "__init__", _make_seed_generator),
            Diversion(_SEED_GENERATORS, "SeedGenerator", "next", _next_seed),
        ]

    def key_parts(self, value: Any) -> list[Any] | None:
        """A layer's pickle is an archive, with the date in it."""
        kind = type(value)
        if any(base.__module__.startswith(f"{self.package}.") for base in kind.__mro__) and hasattr(kind, "weights"):
            return [kind, value.get_config(), value.get_weights()]
        return None


def _custom_objects(saveable: object) -> Iterator[Any]:
    """The user's classes and functions in a layer, in its layers, and in their initializers and the like."""
    return (
        code for code in map(_code_of, reachable([saveable], _parts_of)) if modules.is_users_module(code.__module__)
    )


def _code_of(obj: object) -> Any:
    """What Keras saves the name of: a class or function itself, and any other object's class."""
    # `hasattr` would run a `__getattr__`. A wrapper of a function has that one's name among its attributes.
    is_named = issubclass(type(obj), (type, types.FunctionType)) or "__qualname__" in attributes(obj)
    return obj if is_named else type(obj)


def _parts_of(obj: object) -> list[Any]:
    home = str(type(obj).__module__)
    is_searched = modules.is_users_module(home) or home.partition(".")[0] in ("keras", "builtins")
    if not is_searched or _code_of(obj) is obj or issubclass(type(obj), types.ModuleType):
        return []
    return [part for _, part in parts(obj)]


def _load(load: Callable[..., Any], arguments: tuple[Any, ...], custom: dict[str, Any]) -> Any:
    """Unpickling `load` has imported Keras."""
    with sys.modules["keras"].saving.custom_object_scope(custom):
        return load(*arguments)


def _read_policy(policies: types.ModuleType) -> str | None:
    """Asking Keras for its policy would fix the default one, which follows `floatx` until then."""
    policy = policies.global_state.get_global_attribute("dtype_policy")
    return None if policy is None else str(policy.name)


def _write_policy(policies: types.ModuleType, name: str | None) -> None:
    if name is not None:
        policies.set_dtype_policy(name)


def _make_seed_generator(
    draws: Draws, original: Callable[..., Any], generator: Any, /, *args: Any, **kwargs: Any
) -> None:
    original(generator, *args, **kwargs)
    if private(generator, "_initial_seed", "keras") is not None:
        draws.own_generators.append(generator)


def _next_seed(draws: Draws, original: Callable[..., Any], generator: Any, ordered: bool = True) -> Any:
    """Keras's `SeedGenerator` asks this for the seed of each draw."""
    if not draws.supplies(generator):
        return original(generator, ordered)
    seed = [draws.rng.getrandbits(30), draws.rng.getrandbits(30)]
    operations = getattr(generator.backend, "ops", generator.backend)  # older releases keep them at the top
    return operations.convert_to_tensor(seed, dtype=generator.state.dtype)
