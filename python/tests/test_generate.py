"""The Rust example `generate` on a published model, against transformers."""

import shutil
import subprocess

import pretrained
import pytest
import transformers
from conftest import PLUGINS

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"


@pytest.fixture(scope="module")
def expected():
    """The text of the first tokens of a greedy answer."""
    model, tokenizer = pretrained.load(transformers.AutoModelForCausalLM, MODEL)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    answer = model.float().generate(**prompt, max_new_tokens=48, do_sample=False)[0, -48:]
    return lambda tokens: tokenizer.decode(answer[:tokens])


@pytest.mark.parametrize(("name", "tokens"), [("cpu", 48), ("core", 3), ("minimal", 3)])
def test_greedy_tokens_are_those_of_transformers(name, tokens, expected, tmp_path):
    shutil.copy(PLUGINS / f"libopdock_{name}.so", tmp_path)
    options = ["--prompt", PROMPT, "--tokens", str(tokens), "--plugins", tmp_path]
    ended = subprocess.run(
        [PLUGINS / "generate", MODEL, *options], capture_output=True, text=True, check=False
    )
    assert f"Running on {name}:0" in ended.stderr
    assert ended.stdout == expected(tokens) + "\n", ended.stderr
