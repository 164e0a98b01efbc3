"""The `shardtool` command. It stands outside the package so that it starts without importing numpy."""

import importlib.machinery
import importlib.util
import signal
import sys


def main() -> int:
    package = importlib.util.find_spec("shardline")
    spec = package and importlib.machinery.PathFinder.find_spec(
        "shardline._native", package.submodule_search_locations
    )
    if not spec or not spec.loader:
        raise ImportError("Shardline's extension module is missing; install the package again")
    # The package is imported after all if FFmpeg is needed, and must then find this same module.
    native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    # The command handles Ctrl-C itself, and Python must not then raise it a second time.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    again = [sys.executable, "-P", "-c", "import sys, _shardtool; sys.exit(_shardtool.main())"]
    return int(native.command(again, sys.argv[1:]))
