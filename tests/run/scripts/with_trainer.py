import common
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        common.tick()


options = common.parser().parse_args()
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=common.VOCABULARY,
    hidden_size=options.width,
    intermediate_size=3 * options.width,
    num_hidden_layers=4,
    num_attention_heads=2,
)
model = LlamaForCausalLM(config)
arguments = TrainingArguments(
    f"{options.out}.trainer",
    use_cpu=options.backend != "nccl",
    ddp_backend=options.backend,
    max_steps=options.steps,
    learning_rate=1e-3,
    per_device_train_batch_size=2,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
rows = [{"input_ids": row, "labels": row} for row in common.text(4 * options.steps)]
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
trainer.train()
common.save(options.out, trainer.model_wrapped, trainer.optimizer.optimizer)
