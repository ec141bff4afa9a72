"""Whether a program is ending because its job is done. Only then may a run finish, which removes its checkpoint."""

import dis
import signal
import sys
import threading
import traceback
from types import FrameType


def is_signalled(error: BaseException | None) -> bool:
    """Whether a signal's handler is running, or has raised that, as with `sys.exit(0)` on SIGTERM."""
    handlers = [getattr(each, "func", each) for each in map(signal.getsignal, signal.valid_signals())]
    codes = {getattr(each, "__code__", None) for each in handlers}
    frames = [*traceback.walk_stack(sys._getframe()), *traceback.walk_tb(error.__traceback__ if error else None)]
    return any(frame.f_code in codes for frame, _ in frames)


def main_frame() -> FrameType | None:
    """The script's outermost one. None on another thread or at a prompt, where the exit says nothing of the job."""
    if threading.current_thread() is not threading.main_thread() or hasattr(sys, "ps1"):
        return None
    return list(traceback.walk_stack(sys._getframe()))[-1][0]


def has_returned(frame: FrameType | None) -> bool:
    """An exit hook is not told of a `sys.exit(1)`, but the frame still shows its last instruction."""
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
