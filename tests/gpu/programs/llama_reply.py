"""llama.cpp replies to a prompt with 1.6 GB of Q8_0 weights, which it first writes if need be."""

import sys
from contextlib import closing
from pathlib import Path

import steps

from bench.runtimes import gguf_model
from bench.runtimes.llama_model import Model
from bench.runtimes.llama_shape import Shape

path = Path(sys.argv[1])
if not path.exists():
    gguf_model.write(path, Shape(width=2048, feed_forward=8192, layers=24, vocabulary=32_000))
tokens = list(range(600))


def step(_index):
    logits = model.evaluate(tokens)
    tokens[:] = [int(logits.argmax())]
    return logits


with closing(Model(path, context=1024)) as model:
    model.warm_up()
    steps.run(step, lambda: model.device_bytes)
