"""Train ResNet-50, or another torchvision classifier, on CIFAR-10 or on your own images."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from shardwise import RunConfig, run_recipe
from shardwise.options import ImageConfig, ResNetConfig


@dataclass
class Config(RunConfig):
    epochs: int = 60
    batch_size: int = 256
    lr: float = 0.2
    lr_batch_size: int | None = None
    """The batch that lr is meant for. If given, the learning rate is lr x batch_size / lr_batch_size."""
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    """One cycle rises linearly for a quarter of the run, and falls to zero."""
    momentum: float = 0.9
    weight_decay: float = 5e-4
    label_smoothing: float = 0.1
    target_loss: float | None = None
    """End training once the validation loss is this low. For a plateau, see patience."""
    sync_batchnorm: bool = True
    """Normalise over all ranks' samples. Without it, the result depends on the number of ranks."""
    image_size: int = 32
    """The side of the images that the model sees."""
    mean: tuple[float, float, float] = (0.4914, 0.4822, 0.4465)
    std: tuple[float, float, float] = (0.2470, 0.2435, 0.2616)
    crop_padding: int = 4
    """Shift each training image at random by up to this many pixels."""
    flip: bool = True
    """Mirror half of the training images."""
    cutout: int = 8
    """Blank a random square of this side in each training image."""
    model: ResNetConfig = field(default_factory=ResNetConfig)
    data: ImageConfig = field(default_factory=ImageConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lr_batch_size", "target_loss", "image_size")
        self.require_positive("weight_decay", "crop_padding", "cutout", or_zero=True)
        self.require_fraction("momentum", "label_smoothing", or_zero=True)


def main(config: Config) -> None:
    # Imported here, so that --help and a mistake in the options are answered at once.
    import torch
    from torch import Tensor
    from torch.nn import functional as F
    from torch.optim.lr_scheduler import LambdaLR
    from torch.utils.data import DataLoader

    from shardwise import Accelerator, Run, one_cycle
    from shardwise.classification import Scorer
    from shardwise.data.images import ImageFormat, Transform, load_images
    from shardwise.models.resnet import build_classifier

    accelerator = Accelerator(**config.accelerator_arguments(), sync_batchnorm=config.sync_batchnorm)
    torch.backends.cudnn.benchmark = bool(config.cuda_graphs)  # both pay while the shapes stay the same
    with Run(accelerator, config) as run:
        form = ImageFormat(3, config.image_size, config.mean, config.std)
        data = load_images(config.data, "cifar10", form)
        transform = Transform(form, accelerator.device, config.seed, config.crop_padding, config.flip, config.cutout)
        workers: dict = {"num_workers": data.workers, "persistent_workers": data.workers > 0}
        train, validation, test = (
            DataLoader(samples, config.batch_size, shuffle=samples is data.train, **workers)
            for samples in (data.train, data.validation, data.test)
        )
        model = build_classifier(config.model, len(data.classes), form.size, load_weights=not run.has_weights())
        lr = config.lr * config.batch_size / (config.lr_batch_size or config.batch_size)
        optimizer = torch.optim.SGD(
            model.parameters(), lr, config.momentum, weight_decay=config.weight_decay, fused=True
        )
        scheduler = (
            one_cycle(optimizer, config.total_steps(train), rising_share=0.25)
            if config.schedule == "one_cycle"
            else LambdaLR(optimizer, lambda _: 1.0)
        )
        model, optimizer, scheduler, train, validation, test = accelerator.prepare(
            model, optimizer, scheduler, train, validation, test
        )

        def loss_of(model: Callable[[Tensor], Tensor], batch: tuple[Tensor, Tensor]) -> Tensor:
            inputs, labels = batch
            return F.cross_entropy(model(inputs), labels, label_smoothing=config.label_smoothing)

        def classify(images: Tensor) -> Tensor:
            return model(transform(images))

        export = {"classifier": "torchvision", "classes": data.classes, "image_format": form.to_dict()}
        run.start(data=data.description, identity={"classes": data.classes, "data": data.fingerprint}, export=export)
        for epoch in run.epochs():
            for images, labels, numbers in run.batches(train):
                accelerator.train_step((transform.augmented(images, numbers, epoch), labels), loss_of)
                scheduler.step()
            metrics = run.evaluate(validation, Scorer(classify))
            run.validate(metrics, score="top1", higher_is_better=True)
            if config.target_loss and metrics["loss"] <= config.target_loss:
                run.end_training("The validation loss has reached --target_loss")

        run.load_best()
        scorer = Scorer(classify)
        run.report_test(run.evaluate(test, scorer))
        scorer.plot(run.folder, data.test, data.classes)


if __name__ == "__main__":
    run_recipe(main, Config)
