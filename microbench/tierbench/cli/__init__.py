"""The entry point of the `tierbench` command, which parses options, calls one API function and prints.

This module imports almost nothing, so that an interrupt is caught from the start. Slow imports wait until a
command runs, so that --help is quick.
"""

import gc
import signal
import sys
import threading
from collections.abc import Sequence

_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
# A large graph has millions of long-lived objects. At Python's default threshold, garbage collection takes a
# fifth of the time.
_GC_THRESHOLD = 20_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the status: 0 done, 1 a case failed, 2 bad input, 3 measure again, 130 Ctrl-C, 143 SIGTERM."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    replaced_handlers = {
        each: default
        for each, default in _DEFAULT_HANDLERS.items()
        if on_main_thread and signal.getsignal(each) == default
    }
    received_signals: list[int] = []
    report_unraisable, thresholds = sys.unraisablehook, gc.get_threshold()

    def interrupt(number: int, _: object) -> None:
        """Treats SIGTERM as Ctrl-C, so temporary files are removed and the user is told what was saved."""
        received_signals.append(number)
        raise KeyboardInterrupt

    def interrupt_again(unraisable: "sys.UnraisableHookArgs") -> None:
        """Sends the signal again if it landed in a finalizer, where Python would print and drop it."""
        if received_signals and unraisable.exc_type is KeyboardInterrupt:
            timer = threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), received_signals[0]])
            timer.daemon = True
            timer.start()
        else:
            report_unraisable(unraisable)

    try:
        gc.set_threshold(_GC_THRESHOLD)
        sys.unraisablehook = interrupt_again
        for number in replaced_handlers:
            signal.signal(number, interrupt)
        from tierbench.cli.app import run

        status = run(sys.argv[1:] if arguments is None else arguments)
    except BaseException:  # an extension module turns an interrupt of its import into another error
        if not received_signals:
            raise
    finally:
        gc.set_threshold(*thresholds)
        sys.unraisablehook = report_unraisable
        for number, default in replaced_handlers.items():
            signal.signal(number, default)
    return 128 + received_signals[0] if received_signals else status
