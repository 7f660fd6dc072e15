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


def check(callback, folder, steps, loss, logged):
    """`logged` is what the framework's own logger got last."""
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
        scalars = read_csv(folder / "scalars.csv")
        rates = [(int(row["step"]), float(row["value"])) for row in scalars if row["name"] == "lr"]
        assert rates == [(step, 0.01) for step in range(1, steps + 1)]
        losses = {int(r["step"]): float(r["value"]) for r in scalars if r["name"] == "loss"}
        assert list(losses) == list(range(1, steps + 1)) and losses[steps] == pytest.approx(loss)
    norm = torch.cat([gradient.flatten() for gradient in expected["grad"].values()]).norm()
    assert logged["brigade/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert not (folder / "alerts.csv").exists()


def poison_at(step):
    return {"c": math.nan} if step == 5 and dist.get_rank() == 1 else None


def hugging_face(folder):
    from transformers import Trainer, TrainingArguments

    from brigade.huggingface import MonitorCallback

    log = Trainer.log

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
            logging_steps=1,
            lr_scheduler_type="constant",
            use_cpu=True,
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        data = [{"x": torch.zeros(1)}] * 100
        trainer = Constant(Known(), arguments, train_dataset=data, callbacks=[callback])
        trainer.train(resume)
        logged = trainer.state.log_history[-2]
        check(callback, folder / "run", steps, logged["loss"], logged)
        assert "log" not in vars(trainer) and Trainer.log is log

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
    from lightning.pytorch.loggers import CSVLogger

    from brigade.lightning import BrigadeStrategy, MonitorCallback

    class Module(Known, LightningModule):
        def training_step(self, *_):
            self.loss = self(self.global_step + 1, poison_at(self.global_step + 1))
            return self.loss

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
            logger=CSVLogger(folder),
            log_every_n_steps=1,
            accumulate_grad_batches=2,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(
            module := Module(), torch.utils.data.DataLoader(range(100)), ckpt_path=checkpoint
        )
        trainer.save_checkpoint(folder / "last.ckpt")
        check(callback, folder / "run", steps, module.loss.item(), trainer.logged_metrics)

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
