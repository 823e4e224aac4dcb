"""`python -m moorage.ort`: run a script or a module with Moorage in onnxruntime's place."""

import argparse
import runpy
import sys
from pathlib import Path

from moorage import MoorageError
from moorage.ort._install import install


def main() -> None:
    parser = argparse.ArgumentParser("python -m moorage.ort")
    parser.description = "Run a Python program with Moorage in onnxruntime's place."
    parser.add_argument("-b", "--backend", metavar="ID,...", help="backends, the preferred first")
    parser.add_argument("-m", dest="module", action="store_true", help="PROGRAM names a module")
    parser.add_argument("program", metavar="PROGRAM", help="a script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    given = parser.parse_args()
    if not (given.module or Path(given.program).exists()):
        parser.error(f"There is no script {given.program!r}.")
    try:
        install(backends=given.backend.split(",") if given.backend else None)
    except MoorageError as error:
        parser.error(str(error))
    sys.argv[:] = given.program, *given.arguments
    if given.module:
        runpy.run_module(given.program, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:  # as `python PROGRAM` would have it
        sys.path[0] = str(Path(given.program).resolve().parent)
    runpy.run_path(given.program, run_name="__main__")


if __name__ == "__main__":
    main()
