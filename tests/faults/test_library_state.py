"""What the script set up in installed libraries holds in a clean worker too."""

import pytest
from test_module_state import check  # noqa: F401


@pytest.fixture
def installed(check):  # noqa: F811
    """As `check`, with the modules in a folder of installed packages."""

    def installed(source, own=None, **libraries):
        files = {f"site-packages__{name}": text for name, text in libraries.items()}
        check(source, "import os, sys; sys.path.append(os.path.abspath('site-packages'))", **files, **(own or {}))

    return installed


LIBRARY = """
CODECS, LIMIT = {}, 1
def load(x, scale=1): return x * scale
def other(x): return x
class Reader:
    def read(self, x): return load(x)
class Child(Reader): pass
"""


def test_patches_travel_and_may_call_what_they_replaced(installed):
    mend = """
        import library
        _other = library.other
        def other(x): return _other(x) + 1000
        library.other = other
    """
    source = """
        import functools, math, library, mend
        load, floor, read = library.load, math.floor, library.Reader.read
        @functools.wraps(load)
        def doubled(x): return 2 * load(x)
        library.load, math.floor = doubled, lambda x: floor(x) + 100
        library.Child.read = lambda self, x: read(self, x) + 10
        def look(x): return library.Child().read(x), library.Reader().read(x), math.floor(x), library.other(x)
        with fl.Loader(fl.source([1]).map(look), workers=1) as loader:
            assert list(loader) == list(loader) == [(12, 2, 101, 1001)]
            library.load, math.floor = functools.partial(load, scale=3), floor
            del library.Child.read
            assert list(loader) == [look(1)] == [(3, 3, 1, 1001)]
    """
    installed(source, {"mend": mend}, library=LIBRARY)


def test_an_accessor_that_a_library_holds_in_a_descriptor(installed):
    library = """
        class Table: pass
        class Accessor:
            def __init__(self, cls): self.cls = cls
            def __get__(self, table, _): return self.cls()
        def register(cls):
            Table.mine = Accessor(cls)
    """
    source = """
        import library
        @library.register
        class Mine:
            size = 3
        agree(lambda _: library.Table().mine.size)
    """
    installed(source, library=library)


def test_what_was_registered_with_sqlite_and_yaml(installed):
    pytest.importorskip("yaml")
    library = """
        import yaml
        def upper(loader, node): return node.value.upper()
        yaml.SafeLoader.add_constructor("!upper", upper)
    """
    source = """
        import json, re, sqlite3, yaml, library
        sqlite3.register_converter("json", json.loads)
        sqlite3.register_adapter(list, json.dumps)
        yaml.SafeLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\\de-\\d"), list("123"))
        def look(x):
            import library, sqlite3, yaml
            connection = sqlite3.connect(":memory:", detect_types=sqlite3.PARSE_COLNAMES)
            return connection.execute('SELECT ? AS "a [json]"', [[x]]).fetchone(), yaml.safe_load("[1e-3, !upper a]")
        assert look(1) == (([1],), [0.001, "A"])
        agree(look)
    """
    installed(source, library=library)


def test_the_job_of_hydra_and_the_options_of_xarray(installed, tmp_path):
    """Stand-ins, which keep them where those libraries do."""
    files = {
        "hydra/__init__.py": "",
        "hydra/core/hydra_config.py": "class HydraConfig:\n cfg = None\n instance = classmethod(lambda cls: cls)",
        "xarray/__init__.py": "",
        "xarray/core/options.py": "OPTIONS = {'arithmetic_join': 'inner'}",
    }
    for name, text in files.items():
        (tmp_path / "site-packages" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site-packages" / name).write_text(text)
    source = """
        sys.path.insert(0, sys.path.pop())  # before the real ones, if they are installed
        from hydra.core.hydra_config import HydraConfig
        from xarray.core import options
        HydraConfig.cfg, options.OPTIONS["arithmetic_join"] = {"cwd": "/data"}, "outer"
        agree(lambda _: (HydraConfig.cfg, options.OPTIONS))
    """
    installed(source)


def test_a_library_that_pip_put_in_another_folder_is_not_the_users(check, tmp_path):  # noqa: F811
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info" / "RECORD").write_text("library.py,sha256=0,1\n")
    library = """
        context = None
        def compiled(x):
            global context
            context = (each for each in [context and 0])
            return x
    """
    source = """
        import library, mine
        mine.SIZE = library.compiled(2)
        agree(lambda x: library.compiled(x) * mine.SIZE)
    """
    check(source, library=library, mine="SIZE = 1")


def test_modules_that_were_imported_for_their_effect(installed):
    source = """
        import library, unused_plugin, used_plugin, own_plugin
        used_plugin.NAME
        agree(lambda _: sorted(library.CODECS))
    """
    plugin = "import library; NAME = library.CODECS[__name__] = __name__"
    installed(source, {"own_plugin": plugin}, library=LIBRARY, unused_plugin=plugin, used_plugin=plugin)


def test_setup_runs_in_each_worker_for_each_pass_and_errors_name_it(installed):
    source = """
        import library
        def setup():
            library.CODECS["raw"] = os.getpid()
            os.environ["TAGS"] = os.environ.get("TAGS", "") + "x"
        def look(_): return library.CODECS["raw"] == os.getpid(), os.environ.get("TAGS")
        library.CODECS["raw"] = 0
        assert "KeyError" in (text := error_of(look)) and "fl.Loader(setup=fn)" in text
        text = error_of(lambda x: x / 0)
        assert "setup=" not in text
        with fl.Loader(fl.source(range(20)).map(look), workers=2, setup=setup) as loader:
            assert list(loader) == list(loader) == [(True, "x")] * 20
    """
    installed(source, library=LIBRARY)


def test_warning_filters_and_the_settings_of_python_and_numpy(check):  # noqa: F811
    check("""
        import csv, decimal, sys, warnings, numpy as np
        class Odd(UserWarning): pass
        def is_error(*arguments):
            try:
                warnings.warn(*arguments)
            except Warning:
                return True
        def look(_):
            filtered = is_error("corrupt file"), is_error("fine"), is_error("x", Odd)
            limits = csv.field_size_limit(), sys.getrecursionlimit()
            return filtered, limits, np.geterr(), str(np.ones(1) / 3), decimal.Decimal(1) / 3
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "corrupt")
        warnings.simplefilter("error", Odd)
        csv.field_size_limit(10**7), sys.setrecursionlimit(5000), np.seterr(all="raise"), np.set_printoptions(2)
        decimal.getcontext().prec = 3
        agree(look)
    """)


def test_workers_log_to_the_same_file(check):  # noqa: F811
    reader = """
        import logging
        log = logging.getLogger("reader")
        log.addHandler(logging.FileHandler("reader.txt"))
        def load(x):
            log.debug("hidden"), log.info("sample %d", x), log.info("secret"), logging.getLogger("quiet").warning("no")
    """
    source = """
        import logging, reader
        logging.basicConfig(filename="log.txt", filemode="w", level=logging.INFO, format="%(name)s: %(message)s")
        logging.getLogger("quiet").setLevel(logging.ERROR)
        reader.log.addFilter(lambda record: record.msg != "secret")
        logging.info("before")
        through(reader.load, 1, 2)
        logging.info("after")
        lines = ["sample 1", "sample 2"] * 2
        assert open("log.txt").read().splitlines() == ["root: before", *(f"reader: {x}" for x in lines), "root: after"]
        assert open("reader.txt").read().splitlines() == lines
    """
    check(source, reader=reader)


def test_loguru_with_a_file_sink(check):  # noqa: F811
    pytest.importorskip("loguru")
    source = """
        from loguru import logger
        import reader
        logger.remove()
        logger.level("NOTE", no=25)
        form = "<red>{level: <5}</red>|{extra} {message}"
        logger.add("log.txt", level="INFO", format=form, compression="gz", enqueue=True)
        bound = logger.bind(part=1)
        through(lambda x: (logger.debug("hidden"), bound.log("NOTE", "script"), reader.load(x)))
        assert open("log.txt").read().splitlines() == ["NOTE |{'part': 1} script", "INFO |{} module"] * 2
    """
    check(source, reader="from loguru import logger\ndef load(x): logger.info('module')")


def test_image_and_hdf5_plugins(check):  # noqa: F811
    pytest.importorskip("hdf5plugin"), pytest.importorskip("pillow_heif")
    check("""
        import h5py, hdf5plugin, pillow_heif
        from PIL import Image
        pillow_heif.register_heif_opener(thumbnails=False)
        Image.new("RGB", (64, 32)).save("a.heic")
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("x", data=[1] * 9999, **hdf5plugin.Zstd())
        def load(_):
            import h5py
            return Image.open("a.heic").size, h5py.File("a.h5")["x"][:].sum(), pillow_heif.options.THUMBNAILS
        agree(load)
        agree(lambda _: Image.open("a.heic").size)
    """)


def test_torch_and_the_libraries_around_it(check):  # noqa: F811
    pytest.importorskip("torch")
    source = """
        import sys, torch, unused
        from torch.distributed import get_rank
        torch.set_grad_enabled(False), torch.set_default_dtype(torch.float64)
        torch.nn.Tanh.forward = lambda self, x: "patched"
        assert through(lambda _: "torch" in sys.modules) == [False]

        series = torch.arange(4000).reshape(-1, 4)
        windows = [series[start : start + 96] for start in range(900)]
        def look(_):
            torch.backends.cudnn.deterministic = True
            shared = windows[-1].data_ptr() - windows[-2].data_ptr(), windows[-1].sum().item()
            return torch.is_grad_enabled(), torch.ones(1).dtype, torch.nn.Tanh()(0), shared
        agree(look)

        def rows():
            if torch.distributed.is_initialized():
                return iter(range(get_rank(), 6, torch.distributed.get_world_size()))
            return iter(range(6))
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
        with fl.Loader(fl.stream(rows), workers=1) as loader:
            assert list(loader) == list(loader) == [1, 4]
            torch.distributed.destroy_process_group()
            assert list(loader) == list(range(6))
    """
    check(source, unused="import torch")


def test_keras_and_jax(run_script):
    pytest.importorskip("keras"), pytest.importorskip("jax")
    source = """
        import jax, keras, numpy as np, feedline as fl
        jax.config.update("jax_enable_x64", True)
        keras.config.set_image_data_format("channels_first")
        keras.mixed_precision.set_global_policy("mixed_float16")
        def negate(x): return -x
        class Shift(keras.layers.Layer):
            def __init__(self, by, **options):
                super().__init__(**options)
                self.by = by
            def call(self, x): return x + self.by
        model = keras.Sequential([keras.Input((2,)), Shift(3), keras.layers.Activation(negate)])
        def look(x):
            settings = keras.utils.img_to_array(np.zeros((4, 5, 3))).shape, keras.layers.Dense(1).compute_dtype
            return int(jax.numpy.asarray(np.array(2**40 + 1))), settings, model(np.ones((1, 2))).tolist()
        print(list(fl.Loader(fl.source([0]).map(look), workers=1)) == [look(0)], look(0))
    """
    script = run_script(source, env={"KERAS_BACKEND": "jax"}, deadline=120)
    assert script.stdout == f"True ({2**40 + 1}, ((3, 4, 5), 'float16'), [[-4.0, -4.0]])\n"
