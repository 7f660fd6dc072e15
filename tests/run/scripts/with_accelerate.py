import common
import torch
from accelerate import Accelerator

options = common.parser().parse_args()
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
model = common.GPT(options.width)
loader = torch.utils.data.DataLoader(common.text(8 * options.steps), 2)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for tokens in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(tokens))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            common.tick()
        optimizer.step()
        optimizer.zero_grad()

common.save(options.out, model, optimizer.optimizer)
accelerator.end_training()
