"""A path, a URL or bytes becomes a seekable file, with a name for error messages."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from feedline.errors import DataError
from feedline.sources.files import is_url, read_bytes, without_secrets
from feedline.sources.retries import Refused

Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview
ENCODED_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)


def open_encoded(source: Encoded, kind: str) -> tuple[str, IO[bytes]]:
    """The name of `source`, and a file for the caller to close. `kind`, such as "an image", names bytes.

    A URL is fetched whole, with retries, so that no network error can arise inside a decoder and pass for damage. A
    failure to read keeps its own type, since the data may be sound.
    """
    if not isinstance(source, ENCODED_TYPES):
        raise TypeError(f"{kind} must be given as a path, a URL or bytes, not {type(source).__name__}")
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return f"{kind} of {len(data):,} bytes", io.BytesIO(data)
    path = os.fspath(source)
    if is_url(path):
        try:
            return without_secrets(path), io.BytesIO(read_bytes(path))
        except Refused as error:  # the store works, and this one file can't be had, as when it is missing
            raise OSError(str(error)) from None
    return path, open(os.path.expanduser(path), "rb")


def size_of(file: IO[bytes]) -> int:
    """In bytes. It leaves the file at its start."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns a decoder's failure into a `DataError` that names the file.

    On damaged input, decoders raise nearly every type of exception.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise DataError(f"Can't decode {name}: {error}") from error
