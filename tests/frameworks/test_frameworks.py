"""The real frameworks train through brigade's reducer, by the one line that the docs give."""

import os

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.optimizers import Wide
from support.oracle import Net, assert_equal_on_all_ranks, data
from support.ranks import run_as_under_torchrun

import brigade


def rounds(model):
    assert type(model) is brigade.DistributedDataParallel
    return model._get_ddp_logging_data()["iteration"]


def one_process(steps, rows=8):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for batch in data(0, shape=(steps * rows, 6)).split(rows):
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
    return list(net.parameters())


def accelerate():
    from accelerate import Accelerator

    brigade.patch(bucket_tensors=3)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    net = Net()
    loader = torch.utils.data.DataLoader(data(0, shape=(24, 6)), 2)
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.1), loader
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    assert rounds(model) == 3
    assert [len(bucket) for bucket in model.plan().buckets] == [3, 3, 2]
    assert accelerator.unwrap_model(model) is net
    torch.testing.assert_close(list(net.parameters()), one_process(3))


def trainer(folder):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    def train(resume):
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        # The embedding is half of the model, and bf16 arithmetic is slow on most CPUs.
        model.resize_token_embeddings(512)
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            bf16=True,
            max_steps=2,
            save_steps=1,
            optim="sgd",
            learning_rate=1e-2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            report_to=[],
            disable_tqdm=True,
        )
        rows = torch.arange(32).reshape(8, 4)
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        before = model.transformer.ln_f.weight.clone()
        trainer = Trainer(model, arguments, train_dataset=dataset)
        trainer.train(resume_from_checkpoint=resume)
        assert not torch.equal(before, model.transformer.ln_f.weight)
        assert_equal_on_all_ranks(model.transformer.h[0].attn.c_attn.weight)
        return rounds(trainer.model_wrapped), list(model.parameters())

    brigade.init()
    brigade.patch()
    count, whole = train(None)
    assert count == 2
    count, resumed = train(f"{folder}/checkpoint-1")
    assert count == 1
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def lightning(folder):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self, automatic):
            super().__init__()
            self.net = Net()
            self.automatic_optimization = automatic

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            if not self.automatic_optimization:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch):
            self.log("rank", float(self.global_rank), sync_dist=True)

        def on_train_end(self):
            self.rounds = rounds(self.trainer.strategy.model)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for automatic in (True, False):
        module = Module(automatic)
        rows = data(0, shape=(24, 6))[int(os.environ["RANK"]) :: 2]
        trainer = L.Trainer(
            strategy=brigade.lightning.BrigadeStrategy(bucket_tensors=3),
            accelerator="cpu",
            devices=2,
            precision="64-true",
            max_epochs=1,
            use_distributed_sampler=False,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
        )
        loader = torch.utils.data.DataLoader(rows, 4)
        trainer.fit(module, loader, loader)
        assert dist.get_backend() == "brigade"
        assert module.rounds == 3
        assert trainer.callback_metrics["rank"] == 0.5
        torch.testing.assert_close(list(module.parameters()), one_process(3))


def expect_resumed(whole, resumed, steps):
    """Each is a model and its optimizer."""
    ends = [[list(net.parameters()), o.state_dict()["state"]] for net, o in (whole, resumed)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert {entry["step"].item() for entry in ends[1][1].values()} == {steps}
    assert_equal_on_all_ranks(ends[1][1][0]["exp_avg"])


def adamw(net):
    return brigade.optim.AdamW(net.parameters(), 0.01, max_grad_norm=0.1)


def resume_accelerate(folder):
    from accelerate import Accelerator

    def train(steps):
        accelerator = Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(net := Wide(), adamw(net))
        if steps[0] > 0:
            accelerator.load_state(folder)
        for step in steps:
            optimizer.zero_grad()
            accelerator.backward(model(data(dist.get_rank(), step, shape=(3, 70))).square().mean())
            optimizer.step()
            if step == 1:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
        assert rounds(model) == len(steps)
        return net, optimizer

    brigade.patch()
    expect_resumed(train(range(4)), train(range(2, 4)), 4)


def resume_trainer(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def train(resume):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=48, n_layer=1, n_head=2))
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=4,
            save_steps=2,
            max_grad_norm=0,
            per_device_train_batch_size=1,
            report_to=[],
            disable_tqdm=True,
        )
        dataset = [{"input_ids": row, "labels": row} for row in torch.arange(32).reshape(8, 4)]
        trainer = Trainer(model, arguments, train_dataset=dataset, optimizers=(adamw(model), None))
        trainer.train(resume_from_checkpoint=resume)
        assert rounds(trainer.model_wrapped) == (2 if resume else 4)
        return model, trainer.optimizer

    brigade.init()
    brigade.patch()
    expect_resumed(train(None), train(f"{folder}/checkpoint-2"), 4)


def resume_lightning(folder):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Wide()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def on_train_batch_end(self, *_):
            assert self.optimizers().grad_norm > 0

        def configure_optimizers(self):
            return adamw(self)

    def train(epochs, resume=None):
        trainer = L.Trainer(
            strategy=brigade.lightning.BrigadeStrategy(),
            accelerator="cpu",
            devices=2,
            precision="64-true",
            max_epochs=epochs,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            logger=False,
            enable_progress_bar=False,
        )
        rows = data(int(os.environ["RANK"]), shape=(8, 70))
        trainer.fit(module := Module(), torch.utils.data.DataLoader(rows, 4), ckpt_path=resume)
        trainer.save_checkpoint(f"{folder}/{epochs}.ckpt")
        return module, trainer.optimizers[0]

    train(1)
    expect_resumed(train(2), train(2, f"{folder}/1.ckpt"), 4)


@pytest.mark.parametrize("framework", [resume_accelerate, resume_trainer, resume_lightning])
def test_a_run_with_brigades_optimizer_resumes_to_the_same_bits(framework, tmp_path):
    run_as_under_torchrun(framework, str(tmp_path))


def test_accelerate():
    run_as_under_torchrun(accelerate)


@pytest.mark.parametrize("framework", [trainer, lightning])
def test_trainers(framework, tmp_path):
    run_as_under_torchrun(framework, str(tmp_path))


def test_no_framework_is_needed_to_import_brigade():
    script = (
        "import sys, brigade; print({'transformers', 'accelerate', 'lightning'} & {*sys.modules})"
    )
    assert ranks.launch("python", 1, "-c", script).stdout.strip() == "set()"
