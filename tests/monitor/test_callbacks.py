"""Hugging Face's Trainer and Lightning, which build the optimizer themselves."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from support import monitoring
from support.monitoring import (
    STATE_KINDS,
    Known,
    Reference,
    expect_records,
    known_gradient,
    read_csv,
)

import brigade

WATCH = ["grad", "local_grad", *STATE_KINDS]


def join_as_launched():
    size = os.environ["WORLD_SIZE"]
    os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # unused: the group is up


def check(callback, folder, steps):
    reference = Reference(clip=1)
    for step in range(1, steps + 1):
        expected = reference.step(step)
    records = callback.monitor.latest()
    expect_records(records, expected, tolerance=2e-5)
    own = {f"{name}.weight": known_gradient(name, steps, 1) for name in "abcde"}
    expect_records(records, {"local_grad": own}, rank=1)
    if dist.get_rank() == 0:
        rows = [
            r for r in read_csv(folder / "stats.csv") if (r["name"], r["kind"]) == ("(all)", "grad")
        ]
        assert [int(row["step"]) for row in rows] == list(range(1, steps + 1))


def poison_at(step):
    return {"c": math.nan} if step == 5 and dist.get_rank() == 1 else None


def hugging_face(folder):
    from transformers import Trainer, TrainingArguments

    from brigade.huggingface import MonitorCallback

    class Constant(Trainer):
        def create_optimizer(self, *_, **__):
            self.optimizer = torch.optim.AdamW(self.model.groups())
            return self.optimizer

        def compute_loss(self, model, inputs, **_):
            step = self.state.global_step + 1
            return model(step, poison_at(step))

    def train(steps, resume):
        callback = MonitorCallback(out=folder / "run", watch=WATCH, on_nonfinite="raise")
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            save_steps=2,
            lr_scheduler_type="constant",
            use_cpu=True,
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        data = [{"x": torch.zeros(1)}] * 100
        Constant(Known(), arguments, train_dataset=data, callbacks=[callback]).train(resume)
        check(callback, folder / "run", steps)

    join_as_launched()
    brigade.patch()
    with pytest.raises(TypeError, match="evry"):
        MonitorCallback(evry=2)
    train(2, None)
    train(4, True)
    with pytest.raises(brigade.NonFiniteError, match=r"step 5: rank 1 produced a NaN.* c\.weight"):
        train(6, True)


def lightning(folder):
    from lightning.pytorch import LightningModule, Trainer

    from brigade.lightning import BrigadeStrategy, MonitorCallback

    class Module(Known, LightningModule):
        def training_step(self, *_):
            return self(self.global_step + 1, poison_at(self.global_step + 1))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.groups())

    def train(steps, checkpoint):
        callback = MonitorCallback(out=folder / "run", watch=WATCH, on_nonfinite="raise")
        trainer = Trainer(
            accelerator="cpu",
            devices=2,
            strategy=BrigadeStrategy(),
            max_steps=steps,
            gradient_clip_val=1,
            callbacks=[callback],
            barebones=True,
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(range(100)), ckpt_path=checkpoint)
        trainer.save_checkpoint(folder / "last.ckpt")
        check(callback, folder / "run", steps)

    join_as_launched()
    train(2, None)
    train(4, folder / "last.ckpt")
    with pytest.raises(brigade.NonFiniteError, match=r"step 5: rank 1 produced a NaN.* c\.weight"):
        train(6, folder / "last.ckpt")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    jobs = {job: (job, 2, tmp_path_factory.mktemp("run")) for job in (hugging_face, lightning)}
    jobs = {job.__name__: arguments for job, arguments in jobs.items()}
    modules = ["transformers.trainer", "lightning.pytorch"]
    return monitoring.after_importing(modules, jobs, env={"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize("framework", ["hugging_face", "lightning"])
def test_a_callback_records_resumes_and_stops_at_a_nan(failures, framework):
    monitoring.passes(failures[framework])
