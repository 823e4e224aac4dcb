"""The libraries, installed into `.cache/libraries/`, and a Python for each side to run them in."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".cache" / "libraries"
LIBRARIES = (
    "rapidocr==3.10.0",
    "fastembed==0.10.0",
    "faster-whisper==1.2.1",
    "piper-tts==1.8.0",
    "silero-vad==6.3",
)


def start(side, arguments):
    """A Python with this one's packages and the libraries. Moorage's side lacks onnxruntime."""
    own = Path(sysconfig.get_path("purelib"))
    links = HOME / side
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir(parents=True)
    for entry in own.iterdir():
        if side == "onnxruntime" or not entry.name.startswith("onnxruntime"):
            (links / entry.name).symlink_to(entry)
    paths = [ROOT, _packages(), *(links if Path(each) == own else each for each in sys.path)]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONPYCACHEPREFIX": str(HOME / "bytecode"),  # an install has its bytecode
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return subprocess.Popen(
        [sys.executable, "-S", *arguments],
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def _packages():
    """What the libraries need that this Python lacks. The first call installs it."""
    folder, wanted = HOME / "packages", "\n".join((sys.version, *LIBRARIES))
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        report = json.loads(_pip("--dry-run", "--report", "-", *LIBRARIES))
        missing = {"{name}=={version}".format(**each["metadata"]) for each in report["install"]}
        _pip("--no-deps", "--no-compile", "--target", folder, *missing | set(LIBRARIES))
        stamp.write_text(wanted)
    return folder


def _pip(*arguments):
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
