"""Ways to feed the loop."""

import random

import accelerate
import numpy as np
import torch
from accelerate import utils
from torch.nn import functional as F
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from idioms import idiom
from idioms.parts import (
    batches,
    cross_entropy,
    fit,
    prepared,
    samples,
    step,
    train,
)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        data = samples()
        return (data[i] for i in range(worker.id if worker else 0, len(data), worker.num_workers if worker else 1))


@idiom
def shuffle_with_a_generator(Accelerator):
    return fit(Accelerator(), loader=batches(shuffle=True, generator=torch.Generator().manual_seed(3)), epochs=2)


@idiom(reference="single")
def shuffle(Accelerator):
    return fit(Accelerator(), loader=batches(shuffle=True), epochs=2)


@idiom
def weighted_sampler(Accelerator):
    sampler = WeightedRandomSampler(range(1, 12), 11, generator=torch.Generator().manual_seed(3))
    return fit(Accelerator(), loader=batches(sampler=sampler), epochs=2)


@idiom
def bucket_batch_sampler(Accelerator):
    buckets = [[4, 1, 7], [0], [2, 3, 5, 6, 10], [9, 8]]
    return fit(Accelerator(), loader=DataLoader(samples(), batch_sampler=buckets))


@idiom
def sampler_with_set_epoch(Accelerator):
    class Rotating:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 11

        def __iter__(self):
            return ((index + 3 * self.epoch) % 11 for index in range(11))

    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=batches(sampler=Rotating()))
    train(accelerator, model, optimizer, loader, epochs=2)
    loader.set_epoch(7)
    return train(accelerator, model, optimizer, loader)


@idiom
def distributed_sampler(Accelerator):
    accelerator = Accelerator()
    sampler = torch.utils.data.DistributedSampler(
        samples(), accelerator.num_processes, accelerator.process_index, shuffle=False
    )
    return fit(accelerator, loader=batches(sampler=sampler))


@idiom
def data_set_of_whole_batches(Accelerator):
    return fit(Accelerator(), loader=DataLoader(list(batches()), batch_size=None))


@idiom
def batch_of_one(Accelerator):
    return fit(Accelerator(gradient_accumulation_steps=2), loader=batches(4, 1))


@idiom
def workers(Accelerator):
    return fit(Accelerator(), loader=batches(num_workers=1, persistent_workers=True), epochs=2)


@idiom
def stream(Accelerator):
    return fit(Accelerator(gradient_accumulation_steps=2), loader=DataLoader(Stream(), 5), epochs=2)


@idiom
def stream_with_workers(Accelerator):
    return fit(Accelerator(), loader=DataLoader(Stream(), 5, num_workers=2))


@idiom
def datasets_streaming(Accelerator):
    import datasets

    x, y = samples().tensors
    rows = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()}).to_iterable_dataset(num_shards=2)
    loader = DataLoader(rows.shuffle(seed=1, buffer_size=4).with_format("torch"), 5)
    return fit(
        Accelerator(), loader=loader, loss=lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]), epochs=2
    )


@idiom
def skip_first_batches(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = prepared(accelerator, loader=batches(21))
    rest = accelerator.skip_first_batches(loader, 2)
    return (
        len(rest),
        train(accelerator, model, optimizer, rest),
        train(accelerator, model, optimizer, accelerate.skip_first_batches(loader, 2)),
    )


@idiom
def loader_attributes(Accelerator):
    accelerator = Accelerator()
    loader = accelerator.prepare(batches())
    ends = [accelerator.gradient_state.end_of_dataloader for _ in loader]
    return (
        isinstance(loader, DataLoader),
        len(loader),
        len(loader.dataset),
        loader.total_batch_size,
        loader.total_dataset_length,
        ends,
    )


@idiom
def batches_as_objects(Accelerator):
    class Batch:
        def __init__(self, rows):
            self.x, self.y = torch.utils.data.default_collate(rows)

    return fit(
        Accelerator(),
        loader=batches(collate_fn=Batch),
        loss=lambda model, batch: F.cross_entropy(model(batch.x), batch.y),
    )


@idiom(reference="single")
def augmentation_in_the_data_set(Accelerator):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn(4) * random.random() + float(np.random.rand()), y

    utils.set_seed(0)
    return fit(Accelerator(), loader=DataLoader(Noisy(*samples().tensors), 5), epochs=2)


@idiom
def resume_a_stream(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=DataLoader(Stream(), 3))
    for index, batch in enumerate(loader):
        step(accelerator, optimizer, cross_entropy(model, batch))
        if index == 1:
            accelerator.save_state("state")
    accelerator.load_state("state")
    return train(accelerator, model, optimizer, accelerator.skip_first_batches(loader, 2))


@idiom(reference="single")
def data_set_with_its_own_generator(Accelerator):
    class Noisy(TensorDataset):
        generator = torch.Generator().manual_seed(1)

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn(4, generator=self.generator), y

    return fit(Accelerator(), loader=DataLoader(Noisy(*samples().tensors), 5))
