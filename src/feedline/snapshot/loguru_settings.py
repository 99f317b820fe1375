"""Loguru, as the user's process has set it up, for a worker to do likewise. It is one of the table in `settings.py`.

As in `log_settings.py`, a sink that is a file or a stream is described by its `Output`, and the worker appends there.
"""

import re
import sys
from types import ModuleType
from typing import Any

from feedline.introspection.pickle_walk import Reduced
from feedline.snapshot.log_settings import Output, output_of
from feedline.snapshot.missing import obstacle_in

_LOOKS_LIKE_MARKUP = re.compile(r"</?[^<>\s{}]*>")  # to loguru, whose formats travel without their colours


def read(loguru: ModuleType) -> dict[str, Any]:
    """Arguments for `logger.configure`. Only the user's process rotates, compresses and removes files."""
    core = loguru.logger._core
    levels = [level._asdict() for level in core.levels.values()]
    handlers = [_read_handler(handler) for handler in core.handlers.values()]
    activation = [(name.removesuffix("."), status) for name, status in reversed(core.activation_list)]
    return {
        "levels": levels,
        "handlers": handlers,
        "extra": core.extra,
        "patcher": core.patcher,
        "activation": activation,
    }


def _read_handler(handler: Any) -> dict[str, Any]:
    parts = vars(handler._sink)
    if "_file_path" in parts:
        output_of(parts["_file"])
        sink = Output(None, parts["_file_path"] or parts["_path"], parts["encoding"])
    elif "_stream" in parts:
        sink = output_of(parts["_stream"]) or Output("stderr")
    elif "_handler" in parts or "_loop" in parts or obstacle_in(handler._sink._function):
        sink = Output("stderr")
    else:
        sink = handler._sink._function
    return {
        "sink": sink,
        "level": handler._levelno,
        "format": handler._formatter if handler._is_formatter_dynamic else handler._formatter.strip(),
        "filter": handler._filter,
        "serialize": handler._serialize,
    }


def write(loguru: ModuleType, state: dict[str, Any]) -> None:
    for level in state["levels"]:
        if level["name"] in loguru.logger._core.levels:
            del level["no"]  # it can't be set twice
    for handler in state["handlers"]:
        if isinstance(handler["format"], str):
            text = handler["format"].removesuffix("\n{exception}")
            handler["format"] = _LOOKS_LIKE_MARKUP.sub(r"\\\g<0>", text)
        if isinstance(output := handler["sink"], Output):
            if output.stream is not None:
                handler["sink"] = getattr(sys, output.stream)
            else:
                handler.update(sink=output.path, encoding=output.encoding, delay=True, watch=True)
    loguru.logger.configure(**state)


def reduce_core(logger: object) -> Reduced:
    """Every logger that `bind` or `opt` makes shares the one core, which holds the sinks."""
    if logger is sys.modules["loguru"].logger._core:
        return _loguru_core, (sys.modules["loguru"],)
    return NotImplemented


def _loguru_core(loguru: ModuleType) -> Any:
    return loguru.logger._core
