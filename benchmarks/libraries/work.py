"""One side of the benchmark: a process that runs a library, an input each time that it is asked.

Each library is a function that imports and loads it, and returns what handles one input. That
returns what must be equal on both sides, and an array that must be close.
"""

import importlib.util
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.libraries import inputs


def rapidocr():
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})

    def read(page):
        found = engine(page)
        return (found.txts, found.boxes.tolist()), np.array(found.scores)

    return read


def fastembed():
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, str(inputs.HOME), specific_model_path=inputs.embedder())
    return lambda texts: (None, np.array(list(model.embed(texts))))


def faster_whisper():
    from faster_whisper import vad

    model = vad.get_vad_model()
    return lambda audio: (vad.get_speech_timestamps(audio), model(audio[:5120].copy()))


def piper():
    from piper import PiperVoice, SynthesisConfig

    voice, still = PiperVoice.load(inputs.voice()), SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak(text):
        audio = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, still)])
        return len(audio), audio

    return speak


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    return lambda audio: (
        get_speech_timestamps(torch.from_numpy(audio), model),
        model(torch.from_numpy(audio[:512]), inputs.RATE).numpy(),
    )


class Library(NamedTuple):
    title: str
    load: Callable
    items: str
    inputs: Callable


LIBRARIES = {
    "rapidocr": Library("RapidOCR", rapidocr, "pages", inputs.pages),
    "fastembed": Library("fastembed", fastembed, "batches", inputs.batches),
    "faster-whisper": Library(
        "faster-whisper's detector", faster_whisper, "recordings", inputs.recordings
    ),
    "piper": Library("Piper", piper, "sentences", lambda: inputs.sentences()[:30]),
    "silero-vad": Library("silero-vad", silero_vad, "recordings", inputs.recordings),
}


def stand_in():
    assert importlib.util.find_spec("onnxruntime") is None
    import moorage.ort

    moorage.ort.install()
    warnings.simplefilter("always", moorage.errors.FallbackWarning)


def serve(name, side):
    """Each request is an input, and each answer the seconds that it took and its result."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def answer(start, result):
        pickle.dump((time.perf_counter() - start, result), answers)
        answers.flush()

    start = time.perf_counter()
    if side == "moorage":
        stand_in()
    handle = LIBRARIES[name].load()
    answer(start, None)
    while sys.stdin.buffer.peek(1):
        item = pickle.load(sys.stdin.buffer)
        answer(time.perf_counter(), handle(item))


if __name__ == "__main__":
    if sys.argv[1] == "record":
        inputs.record()
    else:
        serve(*sys.argv[1:])
