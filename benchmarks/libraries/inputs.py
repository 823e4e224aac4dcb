"""What the libraries are given: prose, pages and speech, each in many sizes."""

import re
import shutil
from pathlib import Path

import numpy as np

from benchmarks.libraries.environments import HOME, ROOT
from moorage._files import atomic_write

RATE = 16000
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def sentences():
    """The clauses of the Apache licence, from 20 to 400 characters long."""
    text = " ".join((ROOT / "LICENSE").read_text().split()).partition("1. Definitions.")[2]
    return [each for each in re.split(r"(?<=[.;:]) ", text) if 20 <= len(each) <= 400]


def batches(count=60):
    """One to sixteen sentences at a time."""
    random, texts = np.random.default_rng(0), sentences()
    return [list(map(str, random.choice(texts, random.integers(1, 17)))) for _ in range(count)]


def pages(count=10):
    """scikit-image's photograph of a page at several scales, in turn with typeset ones."""
    from PIL import Image, ImageDraw, ImageFont
    from skimage import data

    random, texts, found = np.random.default_rng(0), sentences(), []
    for number in range(count):
        width, height = random.integers(500, 1200), random.integers(300, 800)
        if number % 2:
            lines = (text[: random.integers(15, 60)] for text in random.choice(texts, 6))
            page, font = Image.new("L", (width, height), 255), ImageFont.load_default(22)
            ImageDraw.Draw(page).text((20, 20), "\n".join(lines), 0, font, spacing=20)
        else:
            page = Image.fromarray(data.page()).resize((width, height))
        found.append(np.asarray(page.convert("RGB")))
    return found


def recordings(count=30):
    """From 5 to 60 seconds of Piper's speech at 16 kHz, with pauses and some hiss."""
    random, speech = np.random.default_rng(0), np.load(HOME / "speech.npy")
    lengths = random.integers(5 * RATE, 60 * RATE, count)
    return [np.resize(np.roll(speech, random.integers(len(speech))), n) for n in lengths]


def voice():
    return str(HOME / "voice" / "model.onnx")


def embedder():
    return str(HOME / "minilm")


def prepare():
    """Download the models that the libraries do not bundle."""
    _download("rhasspy/piper-voices", VOICE, "voice/model.onnx")
    _download("rhasspy/piper-voices", f"{VOICE}.json", "voice/model.onnx.json")
    _download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "minilm/model.onnx")
    for name in "config", "tokenizer", "tokenizer_config", "special_tokens_map":
        _download("Xenova/all-MiniLM-L6-v2", f"{name}.json", f"minilm/{name}.json")


def record():
    """Have Piper read some sentences. This needs the libraries."""
    from piper import PiperVoice
    from scipy.signal import resample_poly

    reader, random, parts = PiperVoice.load(voice()), np.random.default_rng(0), []
    for text in [each for each in sentences() if len(each) < 120][:8]:
        for chunk in reader.synthesize(text):
            parts.append(resample_poly(chunk.audio_float_array, RATE, chunk.sample_rate) / 2)
        parts.append(np.zeros(random.integers(RATE // 2, 3 * RATE)))
    speech = np.concatenate(parts)
    with atomic_write(HOME / "speech.npy") as file:
        np.save(file, (speech + random.normal(0, 0.003, len(speech))).astype(np.float32))


def _download(repository, name, target):
    from huggingface_hub import hf_hub_download

    if not (path := HOME / target).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        fetched = Path(hf_hub_download(repository, name))
        with fetched.open("rb") as source, atomic_write(path) as file:
            shutil.copyfileobj(source, file)
