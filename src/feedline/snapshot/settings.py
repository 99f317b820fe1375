"""The well-known settings of installed libraries, in one table. Each is read here and written in a worker.

A worker takes a library's settings when it imports that library, and imports none for their sake.

To add one, put a line into `TABLE`, or for a framework into its `Framework.settings`. `_attributes`,
`getter_and_setter`, `_keywords` and `_registry` make the usual kinds, and any other needs a function that reads it and
one that writes it. Writing must also work in a worker that has the setting of an earlier pass.
"""

import contextlib
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from feedline import frameworks
from feedline.errors import ShippingError
from feedline.introspection import modules
from feedline.introspection.pickle_walk import Reduced
from feedline.snapshot import loguru_settings
from feedline.snapshot.missing import obstacle_in, or_missing


class Setting(NamedTuple):
    """`read` and `write` are given the module first. `write` travels by name."""

    module: str
    read: Callable[[ModuleType], object]
    write: Callable[..., None]
    arguments: tuple[Any, ...] = ()  # for `write`, between the module and the value


def _attributes(module: str, *names: str) -> Setting:
    """Plain globals. One that a release doesn't have is no setting of that release."""
    return Setting(module, lambda found: {name: vars(found)[name] for name in names if name in vars(found)}, _assign)


def _assign(module: ModuleType, values: dict[str, Any]) -> None:
    vars(module).update(values)


def getter_and_setter(module: str, getter: str, setter: str) -> Setting:
    """A function that gives the setting and one that takes it, by their paths in the module."""
    return Setting(module, lambda _: _call(module, getter), _set_if_other, (getter, setter))


def _call(module: str, path: str, *arguments: object) -> Any:
    return _reach(module, path)(*arguments)


def _set_if_other(module: ModuleType, getter: str, setter: str, value: Any) -> None:
    if _call(module.__name__, getter) != value:  # some setters import a great deal
        _call(module.__name__, setter, value)


def _keywords(module: str, getter: str, setter: str) -> Setting:
    """A function that gives several settings as a dict, and one that takes them as keywords."""
    return Setting(module, lambda _: dict(_call(module, getter)), _set_keywords, (setter,))


def _set_keywords(module: ModuleType, setter: str, values: dict[str, Any]) -> None:
    getattr(module, setter)(**values)


def _registry(module: str, path: str) -> Setting:
    """A dict of the library's, in which the user's entries are to be found too."""
    return Setting(
        module, lambda _: _each_or_missing(_reach(module, path), f"{module}.{path}"), _update_registry, (path,)
    )


def _each_or_missing(entries: dict[Any, Any], name: str) -> dict[Any, Any]:
    """One entry that can't travel must not stop a worker that never reads it."""
    return {key: or_missing(value, f"{name}[{key!r}]") for key, value in entries.items()}


def _reach(module: str, path: str) -> Any:
    return operator.attrgetter(path)(sys.modules[module])


def _update_registry(module: ModuleType, path: str, entries: dict[Any, Any]) -> None:
    _reach(module.__name__, path).update(entries)


# NumPy, decimal and locale


def _write_print_options(numpy: ModuleType, options: dict[str, Any]) -> None:
    options.pop("override_repr", None)
    numpy.set_printoptions(**options)


def _write_locale(locale: ModuleType, name: str) -> None:
    with contextlib.suppress(locale.Error):  # another machine may not have it
        locale.setlocale(locale.LC_ALL, name)


def _write_decimal(decimal: ModuleType, context: Any) -> None:
    decimal.setcontext(context)


# SQLite and YAML


def _write_adapters(sqlite3: ModuleType, adapters: dict[type, Any]) -> None:
    for kind, adapter in adapters.items():
        sqlite3.register_adapter(kind, adapter)


def _read_adapters(sqlite3: ModuleType) -> dict[type, Any]:
    adapters = {kind: adapter for (kind, _), adapter in sqlite3.adapters.items() if obstacle_in(kind) is None}
    return _each_or_missing(adapters, "sqlite3.adapters")


def _read_yaml(yaml: ModuleType) -> dict[tuple[str, str], dict[Any, Any]]:
    """A loader has a table of its own only once something has been added to it."""
    return {
        (name, table): _each_or_missing(entries, f"yaml.{name}.{table}")
        for name, cls in vars(yaml).items()
        if name.endswith("Loader") and isinstance(cls, type)
        for table, entries in vars(cls).items()
        if table.startswith("yaml_")
    }


def _write_yaml(yaml: ModuleType, tables: dict[tuple[str, str], dict[Any, Any]]) -> None:
    for (name, table), entries in tables.items():
        setattr(getattr(yaml, name), table, entries)


# Pillow


_PILLOW_TABLES = ("OPEN", "MIME", "SAVE", "SAVE_ALL", "EXTENSION", "DECODERS", "ENCODERS")


def _read_pillow(image: ModuleType) -> dict[str, dict[str, Any]]:
    """What plug-ins have registered. Pillow loads its own when it needs them."""

    def is_foreign(entry: object) -> bool:
        code = entry[0] if isinstance(entry, tuple) else entry
        return not getattr(code, "__module__", "PIL.").startswith("PIL.")

    tables = {name: dict(getattr(image, name)) for name in _PILLOW_TABLES}
    found = {name: {key: each for key, each in table.items() if is_foreign(each)} for name, table in tables.items()}
    formats = {*found["OPEN"], *found["SAVE"]}
    found["MIME"] = {key: mime for key, mime in tables["MIME"].items() if key in formats}
    found["EXTENSION"] = {key: name for key, name in tables["EXTENSION"].items() if name in formats}
    return found


def _write_pillow(image: ModuleType, tables: dict[str, dict[str, Any]]) -> None:
    if any(tables.values()):
        image.init()  # or Pillow's own, loaded later, would take the place of a plug-in for the same format
    image.ID.extend(name for name in tables["OPEN"] if name not in image.ID)
    for name, entries in tables.items():
        getattr(image, name).update(entries)


def _read_constants(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name.isupper()}


# pandas and Hugging Face's datasets


def _read_pandas(config: ModuleType) -> dict[str, Any]:
    """The options that are not at their defaults."""
    found = {}
    for name, option in config._registered_options.items():
        value = config._global_config
        for part in name.split("."):
            value = value[part]
        if value != option.defval and not name.startswith(("display.", "plotting.", "styler.")):
            found[name] = value
    return found


def _write_pandas(config: ModuleType, values: dict[str, Any]) -> None:
    defaults = {name: config._registered_options[name].defval for name in _read_pandas(config)}
    with warnings.catch_warnings(action="ignore"):  # the script has been told what is deprecated
        for name, value in {**defaults, **values}.items():
            config.set_option(name, value)


def _write_caching(datasets: ModuleType, is_enabled: bool) -> None:
    if is_enabled:
        datasets.enable_caching()
    else:
        datasets.disable_caching()


# Configuration libraries


def _read_gin(gin: ModuleType) -> tuple[dict[Any, Any], dict[str, Any]]:
    constants = {name: value for name, value in gin._CONSTANTS.items() if value is not gin.REQUIRED}
    bindings = {key: _each_or_missing(values, f"gin's {key[1]}") for key, values in gin._CONFIG.items()}
    return bindings, _each_or_missing(constants, "gin's constants")


def _write_gin(gin: ModuleType, state: tuple[dict[Any, Any], dict[str, Any]]) -> None:
    bindings, constants = state
    gin.enter_interactive_mode()  # so that a module which is imported later may define its constants again
    gin._CONFIG.clear()
    gin._CONFIG.update(bindings)
    for name, value in constants.items():
        gin._CONSTANTS[name] = value


def _is_importing_users_code() -> bool:
    return any(map(modules.is_being_imported, modules.own_modules()))


def _read_resolvers(container: ModuleType) -> dict[str, Any]:
    resolvers = container.BaseContainer._resolvers
    return _each_or_missing({name: resolvers[name] for name in resolvers if name[:3] != "oc."}, "OmegaConf's resolvers")


def _write_resolvers(container: ModuleType, resolvers: dict[str, Any]) -> None:
    """Registering a name twice is an error, so they are found only where a worker's imports have registered none."""
    registered = container.BaseContainer._resolvers
    if not isinstance(registered, _WithFallback):
        registered = container.BaseContainer._resolvers = _WithFallback(registered)
    registered.fallback = resolvers


class _WithFallback(dict[str, Any]):
    fallback: dict[str, Any]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name in self.fallback and not _is_importing_users_code())

    def __getitem__(self, name: str) -> Any:
        return self.fallback[name] if name in self.fallback else super().__getitem__(name)


def _read_hydra(config: ModuleType) -> object:
    """The job's own configuration, which `to_absolute_path` and `${hydra:...}` read."""
    return or_missing(config.HydraConfig.instance().cfg, "HydraConfig")


def _write_hydra(config: ModuleType, job: object) -> None:
    config.HydraConfig.instance().cfg = job


def _read_flags(flags: ModuleType) -> dict[str, Any] | None:
    if not flags.FLAGS.is_parsed():
        return None
    return _each_or_missing({name: flags.FLAGS[name].value for name in flags.FLAGS}, "FLAGS")


def _write_flags(flags: ModuleType, values: dict[str, Any] | None) -> None:
    """A flag that only the script defines is defined here. A module that defines it later doesn't undo its value."""
    if values is None:
        return
    for name, value in values.items():
        if name not in flags.FLAGS:
            flags.FLAGS[name] = flags.Flag(flags.ArgumentParser(), None, name, None, "", allow_override=True)
        flag = flags.FLAGS[name]
        if flag.value is not value:
            flag.value = value
        flag.using_default_value = False
    flags.FLAGS.mark_as_parsed()


TABLE = [
    getter_and_setter("sys", "getrecursionlimit", "setrecursionlimit"),
    getter_and_setter("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    getter_and_setter("csv", "field_size_limit", "field_size_limit"),
    getter_and_setter("socket", "getdefaulttimeout", "setdefaulttimeout"),
    Setting("decimal", lambda decimal: decimal.getcontext(), _write_decimal),
    Setting("locale", lambda locale: locale.setlocale(locale.LC_ALL), _write_locale),
    _registry("sqlite3", "converters"),
    Setting("sqlite3", _read_adapters, _write_adapters),
    Setting("yaml", _read_yaml, _write_yaml),
    Setting("loguru", loguru_settings.read, loguru_settings.write),
    _keywords("numpy", "geterr", "seterr"),
    getter_and_setter("numpy", "geterrcall", "seterrcall"),
    Setting("numpy", lambda numpy: numpy.get_printoptions(), _write_print_options),
    _attributes("PIL.Image", "MAX_IMAGE_PIXELS"),
    Setting("PIL.Image", _read_pillow, _write_pillow),
    _attributes("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", "MAXBLOCK"),
    _attributes("PIL.PngImagePlugin", "MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    _attributes("PIL.GifImagePlugin", "LOADING_STRATEGY"),
    Setting("pillow_heif.options", _read_constants, _assign),
    getter_and_setter("cv2", "useOptimized", "setUseOptimized"),
    getter_and_setter("monai.data.meta_obj", "get_track_meta", "set_track_meta"),
    Setting("pandas._config.config", _read_pandas, _write_pandas),
    _keywords("sklearn", "get_config", "set_config"),
    Setting("datasets", lambda datasets: datasets.is_caching_enabled(), _write_caching),
    _registry("dask.config", "config"),
    _registry("xarray.core.options", "OPTIONS"),
    _registry("zarr.core.config", "config.config"),
    _registry("fsspec.config", "conf"),
    Setting("gin.config", _read_gin, _write_gin),
    Setting("omegaconf.basecontainer", _read_resolvers, _write_resolvers),
    Setting("hydra.core.hydra_config", _read_hydra, _write_hydra),
    Setting("absl.flags", _read_flags, _write_flags),
]


def read_all() -> Iterator[tuple[Setting, object]]:
    """Those of the libraries that this process has imported."""
    of_frameworks = [setting for framework in frameworks.imported() for setting in framework.settings()]
    for setting in TABLE + of_frameworks:
        package = setting.module.partition(".")[0]
        module = sys.modules.get(setting.module)
        if module is None or modules.is_being_imported(package) or _is_lookalike(package):
            continue
        try:
            yield setting, setting.read(module)
        except AttributeError as error:
            raise ShippingError(
                f"feedline can't read the settings of {package} {_version(package)} to give them to its workers: "
                f"{error}. Install another version of it or of feedline, or use workers=fl.Threads(n) or workers=0."
            ) from error


def refuse(module: ModuleType, reason: str) -> None:
    """Takes the place of `write` for a setting that can't travel."""
    raise ShippingError(f"{reason}. Keep the work in this process with workers=fl.Threads(n) or workers=0.")


def _is_lookalike(package: str) -> bool:
    """A module of the user's may have a library's name, as `datasets.py` often has."""
    namespace = modules.namespace_of(sys.modules.get(package))
    return modules.is_users_module(package) or ("__path__" in namespace and not namespace.get("__file__"))


def _version(package: str) -> str:
    from importlib import metadata  # it is slow to import

    with contextlib.suppress(metadata.PackageNotFoundError):
        return str(getattr(sys.modules[package], "__version__", None) or metadata.version(package))
    return "(of an unknown version)"


def reduce_singleton(obj: object) -> Reduced:
    """A library's object that holds its settings stands for the worker's own, to which the table gives them."""
    home = type(obj).__module__
    if home == "absl.flags._flagvalues" and obj is sys.modules[home].FLAGS:
        return getattr, (sys.modules["absl.flags"], "FLAGS")
    if home == "loguru._logger":
        return loguru_settings.reduce_core(obj)
    return NotImplemented
