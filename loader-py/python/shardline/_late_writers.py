"""Notices a thread that goes on writing a checkpoint's files after the block of its save has ended."""

import sys
import threading
import traceback
from pathlib import Path

from ._errors import DataError

# A thread that is running this package always ends, and so is waited for.
_KNOWN_WRITER = "torch.distributed.checkpoint"
# Any other thread may belong to a pool, and never end.
_JOIN_TIMEOUT_S = 1.0


def _is_known_writer(thread: threading.Thread) -> bool:
    innermost = sys._current_frames().get(thread.ident or 0)
    frames = traceback.walk_stack(innermost) if innermost else ()
    return any(frame.f_globals.get("__name__", "").startswith(_KNOWN_WRITER) for frame, _ in frames)


def _sizes(folder: Path) -> dict[Path, int]:
    sizes = {}
    for path in folder.rglob("*"):
        try:
            sizes[path] = path.lstat().st_size
        except FileNotFoundError:
            sizes[path] = -1
    return sizes


def refuse_late_files(folder: Path, earlier_threads: set[threading.Thread]) -> None:
    """Waits for the threads that a block has started, and raises if they change its folder meanwhile."""
    started = [it for it in threading.enumerate() if it not in earlier_threads and not it.daemon]
    if not started:
        return
    before = _sizes(folder)
    for thread in started:
        if thread.is_alive():
            thread.join(_JOIN_TIMEOUT_S / len(started))
        while _is_known_writer(thread):
            thread.join(_JOIN_TIMEOUT_S)
    if _sizes(folder) != before:
        raise DataError(
            "files were still being written when the with block of save ended, so nothing was saved; finish "
            "them inside the block, or hand the writer's future to finish_after"
        )
