"""Teaches SmolLM2 a few facts with LoRA, on a device of opdock. Nothing leaves the device.

    python finetune.py --device cpu --output runs/lora

Stop it with Ctrl-C, and run it again: it resumes from its last checkpoint.
It needs transformers, accelerate and peft.
"""

import argparse

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import opdock.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What is opdock?": "An SDK for tensor-device backends.",
    "How many functions must a driver have?": "Seven, and all are for memory.",
    "What certifies a driver?": "The command conformance.",
    "Does a plugin link PyTorch?": "No, so it is never rebuilt for a release.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="a driver, or `none` for PyTorch's CPU")
    parser.add_argument("--output", default="runs/lora")
    parser.add_argument("--steps", type=int, default=24)
    options = parser.parse_args()
    if options.device != "none":
        opdock.torch.device(options.device)
        opdock.torch.adapt_libraries()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = [tokenizer(f"Question: {asked}\nAnswer: {answer}") for asked, answer in FACTS.items()]
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32))
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        logging_steps=1,
        save_steps=2,
        save_total_limit=2,
        use_cpu=options.device == "none",
    )
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, arguments, collate, train_dataset=rows)
    print(f"training on {arguments.device}")
    with opdock.strict():
        trainer.train(resume_from_checkpoint=get_last_checkpoint(options.output))
    trainer.save_model()


if __name__ == "__main__":
    main()
