"""The published models that the tests load. Running this file fetches them."""

import transformers


def load(kind, name):
    return kind.from_pretrained(name).eval(), transformers.AutoTokenizer.from_pretrained(name)


def distilgpt2():
    return load(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")


def minilm():
    return load(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")


if __name__ == "__main__":
    distilgpt2()
    minilm()
    load(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
