"""Train a small convolutional network on MNIST, or on your own images."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardwise import RunConfig, run_recipe
from shardwise.options import ImageConfig, MNISTConfig


@dataclass
class Config(RunConfig):
    epochs: int = 20
    batch_size: int = 64
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 5e-4
    crop_padding: int = 1
    """Shift each training image at random by up to this many pixels."""
    model: MNISTConfig = field(default_factory=MNISTConfig)
    data: ImageConfig = field(default_factory=ImageConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_fraction("momentum", or_zero=True)
        self.require_positive("weight_decay", "crop_padding", or_zero=True)


def main(config: Config) -> None:
    # Imported here, so that --help and a mistake in the options are answered at once.
    import torch
    from torch import Tensor
    from torch.nn import functional as F
    from torch.utils.data import DataLoader

    from shardwise import Accelerator, Run, warmup_cosine
    from shardwise.classification import Scorer
    from shardwise.data.images import ImageFormat, Transform, load_images
    from shardwise.models.mnist import MNISTNet

    accelerator = Accelerator(**config.accelerator_arguments())
    torch.backends.cudnn.benchmark = bool(config.cuda_graphs)  # both pay while the shapes stay the same
    with Run(accelerator, config) as run:
        form = ImageFormat(channels=1, size=28, mean=(0.1307,), std=(0.3081,))
        data = load_images(config.data, "mnist", form)
        transform = Transform(form, accelerator.device, config.seed, config.crop_padding)
        workers: dict = {"num_workers": data.workers, "persistent_workers": data.workers > 0}
        train, validation, test = (
            DataLoader(samples, config.batch_size, shuffle=samples is data.train, **workers)
            for samples in (data.train, data.validation, data.test)
        )
        model = MNISTNet(config.model, len(data.classes))
        optimizer = torch.optim.SGD(
            model.parameters(), config.lr, config.momentum, weight_decay=config.weight_decay, fused=True
        )
        scheduler = warmup_cosine(optimizer, config.total_steps(train))
        model, optimizer, scheduler, train, validation, test = accelerator.prepare(
            model, optimizer, scheduler, train, validation, test
        )

        def loss_of(model: Callable[[Tensor], Tensor], batch: tuple[Tensor, Tensor]) -> Tensor:
            inputs, labels = batch
            return F.cross_entropy(model(inputs), labels)

        def classify(images: Tensor) -> Tensor:
            return model(transform(images))

        export = {"classifier": "mnist", "classes": data.classes, "image_format": form.to_dict()}
        run.start(data=data.description, identity={"classes": data.classes, "data": data.fingerprint}, export=export)
        for epoch in run.epochs():
            for images, labels, numbers in run.batches(train):
                accelerator.train_step((transform.augmented(images, numbers, epoch), labels), loss_of)
                scheduler.step()
            run.validate(run.evaluate(validation, Scorer(classify)), score="top1", higher_is_better=True)

        run.load_best()
        scorer = Scorer(classify)
        run.report_test(run.evaluate(test, scorer))
        scorer.plot(run.folder, data.test, data.classes)


if __name__ == "__main__":
    run_recipe(main, Config)
