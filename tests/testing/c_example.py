"""The example that generates C, as it is or with one piece of its text replaced."""

import importlib
import shutil
import sys
from contextlib import contextmanager

from tests.support import ROOT, require

SOURCE = ROOT / "examples" / "plugin-c" / "moorage_c"


@contextmanager
def c_plugin(folder, file=None, old="", new=""):
    require(shutil.which("cc"), "a C compiler")
    package = shutil.copytree(SOURCE, folder / "moorage_c", ignore=lambda *_: ["__pycache__"])
    if file is not None:
        text = (package / file).read_text()
        assert old in text, f"{file} no longer has {old!r}"
        (package / file).write_text(text.replace(old, new, 1))
    sys.path.insert(0, str(folder))
    try:
        yield importlib.import_module("moorage_c")
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.partition(".")[0] == "moorage_c"]:
            del sys.modules[name]
