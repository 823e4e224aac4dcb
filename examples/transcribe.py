"""Speech to text with Whisper, thirty seconds at a time.

    pip install "tokenizers<1" huggingface_hub
    python examples/transcribe.py speech.wav

It takes a WAV file of 16-bit samples, and downloads whisper-tiny from Hugging Face. The decoder's
state holds both the cache of its own tokens and the keys and values that it made of the sound.
"""

import argparse
import wave
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import moorage

REPOSITORY = "Xenova/whisper-tiny"
RATE, SECONDS = 16000, 30
WINDOW, HOP, BANDS = 400, 160, 80
MAX_TOKENS = 448


def read_sound(path: str) -> np.ndarray:
    """One channel at 16 kHz, from -1 to 1."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} does not hold 16-bit samples.")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        sound, rate = frames.reshape(-1, file.getnchannels()).mean(axis=1), file.getframerate()
    count = len(sound) * RATE // rate
    if rate != RATE and count:
        sound = np.fft.irfft(np.fft.rfft(sound), count) * RATE / rate
    return sound[:count] / 32768


def mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale, linear up to 1 kHz and then logarithmic."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), BANDS + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    pitches = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.array([np.interp(pitches, t, [0, 2 / (t[2] - t[0]), 0]) for t in triangles])


def spectrum(sound: np.ndarray) -> np.ndarray:
    """What the encoder takes: [1, 80, 3000] logarithms of power, for at most thirty seconds."""
    padded = np.pad(np.pad(sound, (0, RATE * SECONDS - len(sound))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)[np.newaxis]


def decode(state: moorage.State, heard: np.ndarray, prompt: list[int], end: int) -> Iterator[int]:
    """The likeliest token each time. Whisper's vocabulary has its text first, then its marks."""
    state.reset()
    tokens = prompt
    while state.length + len(tokens) <= state.capacity:
        feeds = {
            "input_ids": np.array([tokens], np.int64),
            "encoder_hidden_states": heard,
            "use_cache_branch": np.array([state.length > 0]),
        }
        tokens = [int(state.run(feeds)["logits"][0, -1, : end + 1].argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sound")
    parser.add_argument("--language", default="en")
    parser.add_argument("--backend", default="cpu")
    given = parser.parse_args()
    sound = read_sound(given.sound)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    marks = ("endoftext", "startoftranscript", given.language, "transcribe", "notimestamps")
    end, *prompt = (tokenizer.token_to_id(f"<|{mark}|>") for mark in marks)
    if None in prompt:
        parser.error(f"Whisper knows no language {given.language!r}")
    with moorage.Runtime() as runtime:
        settings = {"backends": [given.backend], "dims": {"batch_size": 1}}
        encoder = runtime.load(hf_hub_download(REPOSITORY, "onnx/encoder_model.onnx"), **settings)
        decoder = runtime.load(
            hf_hub_download(REPOSITORY, "onnx/decoder_model_merged.onnx"),
            state={"present.*": "past_key_values.*"},
            **settings,
        )
        with decoder.state(MAX_TOKENS) as state:
            for start in range(0, len(sound), RATE * SECONDS):
                features = spectrum(sound[start : start + RATE * SECONDS])
                heard = encoder.run({"input_features": features})["last_hidden_state"]
                print(tokenizer.decode(list(decode(state, heard, prompt, end))).strip())


if __name__ == "__main__":
    main()
