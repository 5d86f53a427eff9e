"""Trains a model on a GPU driver, and marks its steps in the driver's log: `steps.py DEVICE MODEL`."""

import os
import sys
import time
from pathlib import Path

import torch
import torchvision
import transformers

import opdock.torch

# A program is compiled once it has been interpreted eight times.
FIRST_STEPS = 10


def gpt2(**sizes):
    config = transformers.GPT2Config(**sizes)
    return transformers.GPT2LMHeadModel(config), torch.randint(
        config.vocab_size, (2, config.n_positions)
    )


MODELS = {
    "tiny gpt2": lambda: gpt2(vocab_size=96, n_positions=16, n_embd=32, n_layer=2, n_head=2),
    "resnet18": lambda: (torchvision.models.resnet18(num_classes=10), torch.randn(2, 3, 32, 32)),
    "gpt2": lambda: gpt2(n_layer=1),
    "resnet50": lambda: (torchvision.models.resnet50(), torch.randn(8, 3, 224, 224)),
}


def wait_for_the_compiler():
    def seconds():
        threads = Path("/proc/self/task").iterdir()
        own = next(it for it in threads if (it / "comm").read_text() == "opdock-compiler\n")
        return (own / "schedstat").read_text()

    before = None
    while before != (before := seconds()):
        time.sleep(1)


def main(name, model, precision="float32"):
    device, (model, batch) = opdock.torch.device(name), MODELS[model]()
    model, batch = model.to(device).train(), batch.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    # The double launches nothing, so the flag of a check would hold garbage.
    opdock.set_index_checks(name != "cuda")

    def step():
        optimizer.zero_grad()
        with opdock.strict():
            with torch.autocast("opdock", torch.bfloat16, enabled=precision == "bfloat16"):
                output = model(batch)
                scores = getattr(output, "logits", output).flatten(0, -2)
                loss = torch.nn.functional.cross_entropy(scores, labels[: len(scores)])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return loss.item()

    labels = torch.randint(10, (4096,)).to(device)
    for _ in range(FIRST_STEPS):
        step()
    wait_for_the_compiler()
    step()
    os.write(2, b"STEADY\n")
    step()
    step()
    os.write(2, b"STEADY\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
