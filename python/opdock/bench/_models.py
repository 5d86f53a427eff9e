"""Whole models, as `transformers` and `torchvision` define them, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._workload import Site, Step, Workload


def text_model(kind: str, **settings: object) -> Any:
    """The `transformers` class of that name, with those changes to its default configuration."""
    import transformers

    model = getattr(transformers, kind)
    return model(model.config_class(**settings))


def vision_model(name: str) -> Any:
    import torchvision

    return torchvision.models.get_model(name)


def images(site: Site) -> Tensor:
    side = site.pick(32, 224, 224)
    return site.normal(site.pick(2, 4, 64), 3, side, side)


def training(site: Site, model: nn.Module, loss: Callable[[], Tensor], autocast: bool) -> Step:
    """Forward, backward, gradient clipping and AdamW, each with PyTorch's defaults."""
    parameters = list(model.to(site.device).train().parameters())
    # So small a rate keeps the weights, and so the work, the same from step to step.
    optimizer = torch.optim.AdamW(parameters, lr=1e-5)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(site.device.type, torch.bfloat16, enabled=autocast):
            value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return value

    return step


def inference(site: Site, model: nn.Module, batch: Tensor) -> Step:
    model.to(site.device).eval()

    def step() -> object:
        with torch.no_grad():
            return model(batch)

    return step


def gpt2_train(site: Site, autocast: bool = False) -> Step:
    layers, width = site.pick((1, 24), (2, 768), (12, 768))
    model = text_model("GPT2LMHeadModel", n_layer=layers, n_embd=width, use_cache=False)
    tokens = site.integers(model.config.vocab_size, *site.pick((1, 8), (2, 256), (8, 1024)))
    return training(site, model, lambda: model(tokens, labels=tokens).loss, autocast)


def resnet50_train(site: Site, autocast: bool = False) -> Step:
    model, batch = vision_model("resnet50"), images(site)
    labels = site.integers(1000, len(batch))
    return training(site, model, lambda: nn.CrossEntropyLoss()(model(batch), labels), autocast)


def bert_infer(site: Site) -> Step:
    layers, width = site.pick((1, 24), (12, 768), (12, 768))
    model = text_model("BertModel", num_hidden_layers=layers, hidden_size=width)
    tokens = site.integers(model.config.vocab_size, *site.pick((1, 8), (2, 128), (32, 512)))
    return inference(site, model.to(site.model_dtype), tokens)


def mobilenet_v2_infer(site: Site) -> Step:
    return inference(site, vision_model("mobilenet_v2"), images(site))


def llama_decode(site: Site) -> Step:
    """Greedy decoding in bf16 after a prompt of 32 tokens, with the shape of SmolLM2-135M."""
    layers, width, tokens = site.pick((1, 36, 2), (30, 576, 16), (30, 576, 16))
    model = text_model(
        "LlamaForCausalLM",
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
    )
    model.to(torch.bfloat16).to(site.device).eval()
    prompt = site.integers(model.config.vocab_size, 1, 32)
    exactly = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return partial(model.generate, prompt, **exactly, do_sample=False, pad_token_id=0)


# Most CPUs have no instructions for bf16, and PyTorch takes minutes to train in it there.
NOT_SMALL = ("tiny", "full")

MODELS = [
    Workload("model/gpt2_train", gpt2_train),
    Workload("model/gpt2_train_bf16", partial(gpt2_train, autocast=True), NOT_SMALL),
    Workload("model/resnet50_train", resnet50_train),
    Workload("model/resnet50_train_bf16", partial(resnet50_train, autocast=True), NOT_SMALL),
    Workload("model/bert_infer", bert_infer),
    Workload("model/mobilenet_v2_infer", mobilenet_v2_infer),
    Workload("model/llama_decode", llama_decode),
]
