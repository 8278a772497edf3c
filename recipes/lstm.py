"""Train a word-level LSTM language model on WikiText-2 or on your own text, in D-RR's or CD-GraB's order."""

import math
from dataclasses import dataclass, field
from typing import Literal

from shardwise import RunConfig, ShardwiseError, run_recipe
from shardwise.options import LSTMConfig, TextConfig


@dataclass
class Config(RunConfig):
    epochs: int = 50
    batch_size: int = 16
    """Streams that the text is cut into. A step reads one window of each."""
    lr: float = 5.0
    clip_norm: float | None = 0.25
    """Clip the gradient's global norm to this; null or 0 clips nothing."""
    sorter: Literal["D-RR", "CD-GraB"] | None = "D-RR"
    """Each worker orders its windows at random (D-RR) or by gradients (CD-GraB). With null they come as written."""
    momentum: float = 0.9
    schedule: Literal["step", "plateau"] = "step"
    """Lower the learning rate every decay_epochs, or once that many in a row bring no better validation loss."""
    decay_epochs: int = 10
    decay_factor: float = 0.1
    carry_state: bool = True
    """Start a training window from the hidden state that its stream's last one left, and not from zeros."""
    model: LSTMConfig = field(default_factory=LSTMConfig)
    data: TextConfig = field(default_factory=TextConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("decay_epochs")
        self.require_fraction("momentum", or_zero=True)
        self.require_fraction("decay_factor")
        self.sorter_workers = min(self.sorter_workers, self.batch_size)  # any more would have no stream
        if self.sorter and self.sorter_unit == "example" and self.carry_state:
            raise ShardwiseError("Single windows as units do not keep to their streams. Add --carry_state false.")


def main(config: Config) -> None:
    # Imported here, so that --help and a mistake in the options are answered at once.
    import torch
    from torch import Tensor
    from torch.optim.lr_scheduler import ReduceLROnPlateau
    from torch.utils.data import DataLoader

    from shardwise import Accelerator, Run, step_decay
    from shardwise.backends.loader import ShardedLoader
    from shardwise.carried_state import CarriedState
    from shardwise.data.text import load_text
    from shardwise.models.lstm import LanguageModel

    accelerator = Accelerator(**config.accelerator_arguments())
    with Run(accelerator, config) as run:
        text, streams = load_text(config.data), config.batch_size
        identity = {"vocabulary_size": len(text.vocabulary), "vocabulary": text.vocabulary, "data": text.fingerprint}
        # Weights that the run starts or resumes from go with the words that they were trained on.
        text = text.in_vocabulary(run.inherited().get("vocabulary", text.vocabulary))
        train, validation, test = (
            DataLoader(text.windows(split, streams), streams) for split in ("train", "validation", "test")
        )
        model = LanguageModel(config.model, len(text.vocabulary))
        shape = model.state_shape
        optimizer = torch.optim.SGD(model.parameters(), config.lr, config.momentum, fused=True)
        scheduler = (
            step_decay(optimizer, config.decay_epochs * config.steps_per_epoch(train), config.decay_factor)
            if config.schedule == "step"
            else ReduceLROnPlateau(optimizer, factor=config.decay_factor, patience=config.decay_epochs - 1)
        )
        model, optimizer, scheduler, train, validation, test = accelerator.prepare(
            model, optimizer, scheduler, train, validation, test
        )

        def loss_of(batch: list[Tensor], state: CarriedState) -> Tensor:
            stream, tokens, targets = batch
            loss, hidden = model(tokens, state[stream], targets)
            state.keep(stream, hidden, accelerator.samples_in_hand)
            return loss

        def evaluate(loader: ShardedLoader) -> dict[str, float]:
            """Reads each stream as it is written. The loader weights the means by tokens."""
            state = CarriedState(streams, shape, accelerator.device)
            metrics = run.evaluate(loader, lambda batch: {"loss": loss_of(batch, state)})
            return metrics | {"perplexity": math.exp(min(metrics["loss"], 700))}

        carried = CarriedState(streams, shape, accelerator.device, config.carry_state)
        run.register("hidden", carried)
        run.start(data=text.description, identity=identity, export={"vocabulary": text.vocabulary})
        for _ in run.epochs():
            for batch in run.batches(train):
                accelerator.train_step(batch, lambda _, batch: loss_of(batch, carried))
                if config.schedule == "step":
                    scheduler.step()
            carried.reset()
            metrics = evaluate(validation)
            run.validate(metrics, score="loss")
            if config.schedule == "plateau":
                scheduler.step(metrics["loss"])

        run.load_best()
        run.report_test(evaluate(test))


if __name__ == "__main__":
    run_recipe(main, Config)
