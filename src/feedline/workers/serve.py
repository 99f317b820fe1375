"""The life of a worker process: it takes in a snapshot, and answers tasks one by one until its socket closes.

The first number of a message's tag says what it is:

- `PROGRESS_PAGE` comes once, with the page on which the worker shows where it is.
- `ENTER` begins a snapshot, with the user's environment. The worker lets go of the last one.
- `ARRAYS` and `SEALED` bring the snapshot's shared memory, and `LOAD` its pickle, which the worker then rebuilds.
- `COMPUTE` and `READ` are tasks. Each gets one answer, in order: `RESULT`, `ERROR`, or `SKIPPED` if it was recalled.

Nothing but a task is answered. So if a snapshot can't be rebuilt, that error is the answer to each of its tasks. A fork
is sent no snapshot, since it was born with one.
"""

import atexit
import contextlib
import functools
import gc
import os
import pickle
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence

from feedline import linux
from feedline.data.failures import EXPLAINERS, NOTHING, Failure
from feedline.errors import ShippingError
from feedline.introspection.modules import ImportWatcher
from feedline.ipc.connection import Connection, Message
from feedline.ipc.memory import Handle, attach, release
from feedline.randomness import Generators, KeptGenerators
from feedline.snapshot import missing
from feedline.snapshot.rebuilding import Rebuilder
from feedline.snapshot.sealed import mapped_here
from feedline.snapshot.shared_arrays import SharedArraysView
from feedline.tasks.context import MARK
from feedline.tasks.program import Program
from feedline.tasks.task import Compute, Read, Task
from feedline.workers import progress_page
from feedline.workers.environment import Environment
from feedline.workers.executor import Executor
from feedline.workers.per_worker import built_here
from feedline.workers.usage import TaskTimer

PROGRESS_PAGE, ENTER, ARRAYS, SEALED, LOAD, COMPUTE, READ = range(7)  # to the worker
RESULT, ERROR, SKIPPED = range(3)  # from it

_MANY_OBJECTS = 200_000


def serve(
    channel: socket.socket,
    environment: Environment | None,
    inherited: Executor | None = None,
    buffers: Sequence[memoryview] = (),
) -> None:
    """Answer tasks until the other end closes.

    Args:
        channel: A blocking socket to the user's process.
        environment: The one that this process is in, if that is known.
        inherited: For a fork of the user's process, the program that it is to run.
        buffers: Those of an earlier pass's worker, for a fork to write its results into.
    """
    atexit._clear()  # those of the spawner are not this process's to run
    linux.keep_freed_memory()
    if not linux.AVAILABLE:
        tempfile.gettempdir()  # later, a lack of descriptors would pass for the lack of a folder
    if inherited is None:
        EXPLAINERS.append(missing.explain)
    server = _Server(connection := Connection(channel), environment, inherited)
    connection.outgoing.adopt(buffers)
    try:
        server.run()
    except EOFError:
        server.unload()
        built_here.clear()
        atexit._run_exitfuncs()  # libraries remove their temporary files there
    except (OSError, MemoryError) as error:  # taking a message in has failed, and the next worker would fare no better
        connection.send((ERROR,), Failure.of(error, "a worker process", NOTHING).surrender())
        with contextlib.suppress(EOFError):
            connection.flush()


def _call_each(hooks: list[Callable[[], None]]) -> None:
    for hook in hooks:
        hook()


class _Server:
    """The state of a worker process between messages."""

    def __init__(self, connection: Connection, environment: Environment | None, inherited: Executor | None) -> None:
        self._connection, self._environment = connection, environment
        self._page = progress_page.ProgressPage(memoryview(bytearray(progress_page.SIZE)))
        self._slot = self._serial = 0
        self._timer = TaskTimer(whole_process=True)
        self._imports: set[str] = set()
        self._arrays, self._arrays_view = SharedArraysView(), memoryview(b"")
        self._sealed: dict[int, memoryview] = {}  # for the snapshot that is about to come
        self._executor = inherited or Executor(Program(), None)
        self._is_forked = inherited is not None
        self._hooks: list[Callable[[str], Callable[[], None] | None]] = []
        self._load_error: BaseException | None = None
        self._froze = False  # the current snapshot's objects
        self._loads = 0
        self._rebuilder: Rebuilder | None = None
        self._before_setup: dict[str, str | None] = {}  # the environment variables that it changed

    def run(self) -> None:
        sys.meta_path.insert(0, ImportWatcher(self._importing))
        while True:
            self._connection.channel.receive()
            for message in self._connection.messages():
                if message.handle is not None:
                    self._attach(message.handle, *message.tag)
                    release(message.handle)
                elif message.tag[0] == ENTER:
                    self._enter(message)
                else:
                    self._answer(message)
                    self._connection.flush()
                del message  # it holds buffers, which the sender wants back

    def _importing(self, name: str) -> Callable[[], None] | None:
        """Count an import as progress, and say what the snapshot and the generators want done after it."""
        if name not in self._imports:  # a loop that keeps trying one import is not progress
            self._imports.add(name)
            self._page.count_import()
        hooks = list(filter(None, (hook_for(name) for hook_for in self._hooks)))
        return functools.partial(_call_each, hooks) if hooks else None

    def _enter(self, message: Message) -> None:
        """The first that is heard of a new snapshot."""
        assert message.payload is not None
        self._page.show_loading(True)
        self.unload()
        self._free_last_snapshot()
        environment = message.payload.open()
        environment.enter(self._environment)
        self._environment = environment

    def _free_last_snapshot(self) -> None:
        """Its objects hold memory and open files, and some libraries refuse to open a file twice."""
        if self._froze:
            gc.unfreeze()
        if self._loads:
            gc.collect()
        if self._froze or self._loads == 1:
            gc.freeze()  # what is left is mostly modules, which later collections then need not walk
        self._froze = False

    def _attach(self, handle: Handle, kind: int, size: int, number: int) -> None:
        """Take in some shared memory. The snapshot's pickle comes last, and has it rebuilt."""
        if kind == PROGRESS_PAGE:
            self._page, self._slot = progress_page.ProgressPage(attach(handle, size)), number
            if self._is_forked:
                self._adopt_inherited()
            return
        if kind == ARRAYS:
            self._arrays_view = self._arrays.refresh(handle, size, number)
            return
        if kind == SEALED:
            self._sealed[number] = mapped_here[number] if number in mapped_here else attach(handle, size)
            return
        mapped_here.clear()
        mapped_here.update(self._sealed)
        self._sealed.clear()
        try:
            with self._sparing_the_collector():
                self._load(attach(handle, size))
        except BaseException as error:
            self._load_error = ShippingError(
                f"a worker couldn't rebuild the pipeline: {type(error).__name__}: {error}. Have each worker make the "
                "object at fault with fl.per_worker(lambda: ...), or use workers=fl.Threads(n) or workers=0."
            )
            self._load_error.add_note(traceback.format_exc().rstrip())
        else:
            if self._loads:
                gc.collect()  # the script's classes and the user's modules have only now let go of what they held
            self._set_up()
        self._loads += 1
        self._page.show_loading(False)

    def _adopt_inherited(self) -> None:
        """What a fork does in place of loading a snapshot."""
        self._page.show_loading(True)
        if self._executor.generators is not None:
            self._hooks = [self._executor.generators.hook_for]
        self._set_up()
        self._page.show_loading(False)

    @contextlib.contextmanager
    def _sparing_the_collector(self) -> Iterator[None]:
        """Walking a million fresh objects again and again takes several times as long as unpickling them."""
        gc.disable()
        try:
            yield
        finally:
            if gc.get_count()[0] > _MANY_OBJECTS:  # for fewer, the collection that must follow would cost more
                self._froze = True
                gc.freeze()
            gc.enable()

    def _load(self, pickled: memoryview) -> None:
        _, contents, layout = pickle.loads(pickled)
        arrays = [self._arrays_view[offset : offset + size] for offset, size in layout]
        rebuilder = self._rebuilder = Rebuilder(contents, arrays)
        self._hooks = [rebuilder.hook_for]
        program, found = rebuilder.unpack()
        generators = Generators(found, kept=KeptGenerators(program)) if program.reseeds else None
        if generators is not None:
            self._hooks.append(generators.hook_for)
        self._executor = Executor(program, generators)

    def _set_up(self) -> None:
        """Run the loader's `setup`, and note which environment variables it changed."""
        if self._executor.program.setup is None:
            return
        variables = dict(os.environ)
        try:
            self._executor.program.setup(self._slot)
        except BaseException as error:
            self._load_error = Failure.of(error, "the set-up of a worker", NOTHING).surrender()
        self._before_setup = {name: variables.get(name) for name, _ in os.environ.items() ^ variables.items()}

    def unload(self) -> None:
        """Close the current snapshot's streams, and undo what it set up in this process."""
        self._executor.close()
        if self._rebuilder is not None:
            self._rebuilder.close()
            self._rebuilder = None
        while self._before_setup:  # the next pass runs it again, and it may append to a variable
            name, value = self._before_setup.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._executor, self._hooks, self._load_error = Executor(Program(), None), [], None

    def _answer(self, message: Message) -> None:
        """Run one task, and queue its answer."""
        self._serial += 1
        if not self._page.begin(self._serial):
            return self._connection.send((SKIPPED,))
        if self._load_error is not None:
            return self._connection.send((ERROR,), self._load_error)
        kind, *numbers = message.tag
        task: Task = Read(*numbers) if kind == READ else Compute(*numbers)
        program, progress = self._executor.program, self._page.words
        try:
            if message.payload is not None and isinstance(task, Compute):
                task = task._replace(items=message.payload.open())
            execute = functools.partial(self._executor.execute, task, self._connection.allocate)
            result, usage = self._timer.measure(task, progress, execute)
        except BaseException as error:
            return self._connection.send((ERROR,), program.blame(error, task, progress))
        progress[MARK] = progress[MARK] if isinstance(task, Read) else 0  # no one call is to blame from here on
        try:
            self._connection.send((RESULT, *usage), result)
            return self._timer.sent()
        except (ShippingError, OSError) as error:
            return self._connection.send((ERROR,), program.refuse_result(error, task))
