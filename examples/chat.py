"""A chat with SmolLM2, whose key-value cache stays in one state from turn to turn.

    pip install "tokenizers<1" onnxruntime-genai onnx-ir torch transformers
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -o smollm2 -p fp32 -e cpu --extra_options hf_token=false
    python examples/chat.py smollm2

The folder holds `model.onnx` and `tokenizer.json`; only making it needs the other packages. With
`-p int4` it is several times quicker, but so small a model then answers much worse.

Each line that you type is a message. `/undo` takes the last exchange back, and `/new` all of them.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import moorage

SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>\n"


class Chat:
    def __init__(self, network: moorage.Network, tokenizer: Tokenizer, capacity: int) -> None:
        self.inputs, self.tokenizer = network.inputs, tokenizer
        self.state = network.state(capacity)
        self.end = tokenizer.encode(END).ids
        self.feed(tokenizer.encode(SYSTEM).ids)
        self.starts = [self.state.length]  # where each exchange begins

    def feed(self, tokens: list[int]) -> int:
        """Add tokens to the state, and return the likeliest next one."""
        old, new = self.state.length, self.state.length + len(tokens)
        feeds = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, new), np.int64),
            "position_ids": np.arange(old, new, dtype=np.int64)[np.newaxis],
        }
        logits = self.state.run({name: feeds[name] for name in self.inputs})["logits"]
        return int(logits[0, -1].argmax())

    def answer(self, message: str, most: int) -> Iterator[str]:
        prompt = self.tokenizer.encode(TURN.format(message)).ids
        room = self.state.capacity - self.state.length - len(prompt) - len(self.end)
        if room < 1:
            yield "(There is no room for that. Try /undo or /new.)"
            return
        token, text = self.feed(prompt), DecodeStream(skip_special_tokens=True)
        for _ in range(min(most, room)):
            if token == self.end[0]:
                break
            yield text.step(self.tokenizer, token) or ""
            token = self.feed([token])
        self.feed(self.end)
        self.starts.append(self.state.length)

    def rewind(self, exchanges: int) -> None:
        del self.starts[max(len(self.starts) - exchanges, 1) :]
        self.state.truncate(self.starts[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--capacity", type=int, default=2048, help="tokens in the whole chat")
    parser.add_argument("--most", type=int, default=256, help="tokens in one answer")
    given = parser.parse_args()
    with moorage.Runtime() as runtime:
        network = runtime.load(
            given.folder / "model.onnx",
            backends=[given.backend],
            dims={"batch_size": 1},
            state={"present.*": "past_key_values.*"},
        )
        tokenizer = Tokenizer.from_file(str(given.folder / "tokenizer.json"))
        chat = Chat(network, tokenizer, given.capacity)
        print("Say something. Ctrl-D ends the chat.", file=sys.stderr)
        for line in filter(None, map(str.strip, sys.stdin)):
            if line in ("/undo", "/new"):
                chat.rewind(1 if line == "/undo" else len(chat.starts))
                continue
            for piece in chat.answer(line, given.most):
                print(piece, end="", flush=True)
            print("\n")


if __name__ == "__main__":
    main()
