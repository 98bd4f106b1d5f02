"""A worker's entry script. It sets up the process before any library starts its threads.

Its one argument is JSON: the parent's id and import path, the socket to serve, the backend, and the CPUs to
stay on.
"""

import sys


def main() -> None:
    # Python put this folder first on the path, where its modules would hide the standard library's.
    sys.path[:] = [entry for entry in sys.path if entry != __file__.rpartition("/")[0]]
    import contextlib
    import ctypes
    import importlib
    import json
    import os
    import resource
    import signal
    from pathlib import Path

    settings = json.loads(sys.argv[1])
    # Its own process group keeps Ctrl-C away, and lets the parent stop or kill whatever a backend spawns.
    # If the parent dies while the group is stopped, POSIX sends the group SIGHUP, which must end it.
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != settings["parent"]:
        return
    os.set_inheritable(settings["socket"], False)  # a child that held it would make a crash look like a hang
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path[:] = settings["path"]
    if settings["backend"] == "onnxruntime":
        # ONNX Runtime leaves AMX unused if it is imported while pinned to one CPU, so import it first. An
        # import error is reported later, when the backend opens.
        with contextlib.suppress(Exception):
            importlib.import_module("tierbench_kernels.backends.onnxruntime.backend")
    if sys.platform == "linux" and settings["cpus"]:
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(int(thread.name), settings["cpus"])

    from tierbench.measure.worker.server import serve

    serve(settings["socket"])


if __name__ == "__main__":
    main()
