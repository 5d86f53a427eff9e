"""Hugging Face's libraries and Lightning."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning
import pytest
import safetensors.torch
import torch
import transformers
from support import assert_close, moved, run_apart
from torch import nn

import opdock.torch
from opdock.torch.lightning import Strategy


@pytest.fixture(autouse=True)
def adapted():
    opdock.torch.adapt_libraries()


def test_safetensors_reads_onto_the_device(second, tmp_path):
    saved, file = {"weight": torch.randn(4, 3)}, tmp_path / "model.safetensors"
    safetensors.torch.save_file(saved, file)
    loaded = safetensors.torch.load_file(file, device=str(second))
    with safetensors.safe_open(file, "pt", device=str(second)) as opened:
        rows = opened.get_slice("weight")[1:3]
    assert loaded["weight"].device == rows.device == second
    assert_close((loaded, rows), (saved, saved["weight"][1:3]), 0)
    assert safetensors.torch.load_file(file)["weight"].is_cpu


def test_trainer_finds_the_device_and_resumes_its_dropout_in_bfloat16(device, tmp_path):
    def train(checkpoint=None):
        torch.manual_seed(0)
        sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "resid_pdrop": 0.5}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        model.lm_head.register_forward_hook(lambda *own: seen.add((own[2].device, own[2].dtype)))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 6))]
        options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.1, "bf16": True}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return moved(dict(model.state_dict()), "cpu")

    seen = set()
    whole = train()
    assert_close(train(str(tmp_path / "checkpoint-2")), whole, 0)
    assert seen == {(device, torch.bfloat16)}


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("16", torch.float16)])
def test_lightning_resumes_its_dropout_in_mixed_precision(precision, dtype, second, tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout())

        def training_step(self, rows):
            result = self.net(rows)
            assert (result.device, result.dtype) == (second, dtype)
            return result.float().square().mean() / 100

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def train(epochs, checkpoint=None):
        torch.manual_seed(0)
        options = {"default_root_dir": tmp_path, "logger": False, "max_epochs": epochs}
        trainer = lightning.Trainer(strategy=Strategy(second, f"{precision}-mixed"), **options)
        with torch.opdock.device(second):
            batches = torch.utils.data.DataLoader(torch.ones(2, 4), batch_size=2)
            trainer.fit(module := Module(), batches, ckpt_path=checkpoint)
        return dict(module.state_dict()), trainer.checkpoint_callback.best_model_path

    halfway, checkpoint = train(2)
    resumed = train(4, checkpoint)[0]
    assert_close(resumed, train(4)[0], 0)
    assert not resumed["net.0.bias"].equal(halfway["net.0.bias"])


def test_a_loaded_model_trains_where_kernels_is_installed(device, tmp_path):
    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    transformers.GPT2Model(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path, device_map=device).train()
    assert model(torch.ones(1, 2, dtype=torch.int64, device=device))[0].device == device


def test_the_import_alone_moves_no_librarys_work():
    printed = run_apart("""
        import opdock.torch
        import accelerate, peft.utils
        print(accelerate.Accelerator().device, peft.utils.infer_device())
    """)
    assert printed == "cpu cpu\n"


def test_the_lora_example_resumes_and_follows_the_cpu(tmp_path):
    def start(device):
        script = Path(__file__).parents[2] / "examples/lora/finetune.py"
        options = [f"--device={device}", f"--output={tmp_path / device}", "--steps=8"]
        return subprocess.Popen([sys.executable, script, *options], stdout=subprocess.PIPE)

    def losses(device):
        with start(device) as process:
            printed = process.stdout.read().decode()
        assert process.returncode == 0
        state = json.loads((tmp_path / device / "checkpoint-8/trainer_state.json").read_text())
        return [step["loss"] for step in state["log_history"]], printed

    with start("cpu") as process:
        while not (tmp_path / "cpu/checkpoint-2/trainer_state.json").exists():
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == -signal.SIGINT

    (actual, printed), (expected, _) = losses("cpu"), losses("none")
    assert "training on opdock:0" in printed and printed.count("'loss'") < 8
    assert actual == pytest.approx(expected, rel=1e-3) and actual[-1] < actual[0]
