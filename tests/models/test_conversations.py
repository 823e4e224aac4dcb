"""Published decoders with a state, and the examples that run them."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import moorage
from benchmarks import builder, decoding, models
from tests.support import ROOT, require
from tests.support.models import assert_close, session

pytestmark = [pytest.mark.full, pytest.mark.hub]
STATE = {"present.*": "past_key_values.*"}


@pytest.mark.parametrize(
    "path",
    [lambda: models.path("smollm2"), lambda: builder.smollm2("fp32")],
    ids=["exported", "built"],
)
def test_smollm2_gives_onnxruntimes_scores_turn_after_turn(path):
    peer, names = session(path()), decoding.cache_names(30)
    cache = {name: np.zeros((1, 3, 0, 64), np.float32) for name in names}
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in names)]
    with moorage.Runtime() as runtime:
        network = runtime.load(path(), backends=["cpu"], dims={"batch_size": 1}, state=STATE)
        state, words = network.state(256), iter(decoding.noise(256))
        for count in (70, 1, 1, 40, 3, 1):
            given = decoding.smollm2_feeds([next(words) for _ in range(count)], state.length)
            given = {name: given[name] for name in network.inputs}
            logits, *presents = peer.run(wanted, given | cache)
            cache = dict(zip(names, presents, strict=True))
            assert_close(state.run(given)["logits"], logits)
            assert not network.report().copies
        assert_close(state.read(), cache)


def example(name, *arguments, typed=None):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    ended = subprocess.run(command, input=typed, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_a_chat_answers_alike_after_an_undo():
    question = "What is the capital of France?\n"
    typed = f"{question}And of Italy?\n/undo\nAnd of Italy?\n/new\n{question}"
    printed = example("chat.py", builder.smollm2("fp32").parent, "--most", "12", typed=typed)
    france, italy, italy_again, france_again = printed.strip().split("\n\n")
    assert (france, italy) == (france_again, italy_again)
    assert "Paris" in france
    assert "Rome" in italy


def test_whisper_writes_down_what_was_said(tmp_path):
    require(shutil.which("espeak-ng"), "espeak-ng")
    said = ["espeak-ng", "-s", "140", "-w", tmp_path / "said.wav", "The boat is in the harbour."]
    subprocess.run(said, check=True)
    assert "in the harbo" in example("transcribe.py", tmp_path / "said.wav")
