"""Adds a remedy to the errors by which the system says that it has run out of something. They keep their types."""

import errno

_MEMORY = (
    "out of memory. Use fewer workers, smaller batches or a lower prefetch_bytes, "
    "keep fewer batches, or give the job more memory (see also `ulimit -v`)."
)
_DESCRIPTORS = "out of file descriptors. Close files that you have opened, use fewer workers, or raise `ulimit -n`."
_THREADS = "out of threads or of memory for them. Use fewer workers or threads, or raise `ulimit -u` or `-v`."
_DISK = "out of disk space. Free some, or choose a folder on another disk."
_FILE_SIZE = "a file, or shared memory, would be larger than allowed. Raise `ulimit -f`, or choose another disk."
_BY_NAME = {
    "ENOMEM": _MEMORY,
    "EMFILE": _DESCRIPTORS,
    "ENFILE": _DESCRIPTORS,
    "ENOSPC": _DISK,
    "EDQUOT": _DISK,
    "EFBIG": _FILE_SIZE,
}


def remedy(error: BaseException | None) -> str | None:
    if isinstance(error, OSError):
        return _BY_NAME.get(errno.errorcode.get(error.errno or 0, ""))
    if type(error) is RuntimeError and str(error) == "can't start new thread":
        return _THREADS
    return _MEMORY if isinstance(error, MemoryError) else None


def explain(error: BaseException | None, where: str = "") -> None:
    """Only the first explanation of an error stays, as it was nearest to the cause."""
    if error is None or (found := remedy(error) or remedy(error.__cause__)) is None:
        return
    if not any(str(note).endswith(found) for note in getattr(error, "__notes__", ())):
        error.add_note(f"feedline: {where}{': ' if where else ''}{found}")
