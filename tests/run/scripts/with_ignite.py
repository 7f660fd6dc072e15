import common
import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_trainer


def train(local_rank):
    torch.manual_seed(idist.get_rank())
    model = idist.auto_model(common.convnet(options.width))
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    loader = idist.auto_dataloader(common.images(8 * options.steps), batch_size=8)
    trainer = create_supervised_trainer(
        model, optimizer, torch.nn.CrossEntropyLoss(), idist.device()
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED, common.tick)
    trainer.run(loader)
    common.save(options.out, model, optimizer)
    globals().update(model=model)  # torch's wrapper can hang if it is freed after its group


options = common.parser().parse_args()
with idist.Parallel(options.backend) as parallel:
    parallel.run(train)
