import common
import lightning as L
import torch


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gpt = common.GPT(options.width)

    def training_step(self, tokens):
        common.tick()
        return self.gpt(tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)

    def on_train_end(self):
        common.save(options.out, self.trainer.strategy.model, self.trainer.optimizers[0])


options = common.parser().parse_args()
L.seed_everything(0)
trainer = L.Trainer(
    accelerator="gpu" if options.backend == "nccl" else "cpu",
    devices=2,
    strategy="ddp",
    max_steps=options.steps,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Module(), torch.utils.data.DataLoader(common.text(4 * options.steps), 2))
