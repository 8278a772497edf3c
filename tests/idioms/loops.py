"""Ways to write the training loop."""

import itertools
import math

import accelerate
import torch
from accelerate import utils
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    Subset,
)

from idioms import idiom
from idioms.parts import (
    batches,
    cross_entropy,
    fit,
    net,
    only_ours,
    outputs,
    prepared,
    samples,
    sgd,
    step,
    train,
)


@idiom
def plain_loop(Accelerator):
    return fit(Accelerator(), epochs=2)


@idiom
def steps_planned_from_len(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = prepared(accelerator, loader=batches(21))
    planned, done = 2 * math.ceil(len(loader) / 2), 0
    scheduler = accelerator.prepare(lr_scheduler.LambdaLR(optimizer, lambda at: 1 - at / planned))
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                step(accelerator, optimizer, cross_entropy(model, batch))
                scheduler.step()
            done += accelerator.sync_gradients
            if done >= planned:
                break
    return planned, done, scheduler.get_last_lr(), outputs(model)


@idiom
def accumulation_with_drop_last(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=4)
    result = fit(accelerator, loader=batches(27, drop_last=True))
    return result, [accelerator.gather_for_metrics(y) for _, y in accelerator.prepare(batches(drop_last=True))]


@idiom
def accumulation_across_epochs(Accelerator):
    plugin = utils.GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=False)
    return fit(Accelerator(gradient_accumulation_plugin=plugin), epochs=2)


@idiom
def accumulation_by_hand(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=batches(16))
    for index, batch in enumerate(loader):
        accelerator.backward(cross_entropy(model, batch) / 2)
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return outputs(model)


@idiom
def no_sync(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=batches(16))
    for index, batch in enumerate(loader):
        with accelerator.no_sync(model):
            if index % 2 == 0:
                accelerator.backward(cross_entropy(model, batch))
                continue
            loss = cross_entropy(model, batch)
            with accelerator.trigger_sync_in_backward(model):
                step(accelerator, optimizer, loss)
    return outputs(model)


@idiom
def growing_accumulation(Accelerator):
    accelerator = Accelerator()
    objects = prepared(accelerator)
    train(accelerator, *objects)
    accelerator.gradient_accumulation_steps = 2
    return train(accelerator, *objects)


@idiom
def batches_read_ahead(Accelerator):
    """Transformers' Trainer reads all the batches of an accumulation before it trains on the first."""
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=batches(16))
    items = iter(loader)
    while group := list(itertools.islice(items, 2)):
        for batch in group:
            accelerator.backward(cross_entropy(model, batch) / 2)
        optimizer.step()
        optimizer.zero_grad()
    return outputs(model)


@idiom
def losses_added_over_batches(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=batches(16))
    total = 0
    for index, batch in enumerate(loader):
        total = total + cross_entropy(model, batch)
        if index % 2:
            step(accelerator, optimizer, total)
            total = 0
    return outputs(model)


@idiom
def two_backward_passes(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    for x, y in loader:
        accelerator.backward(F.cross_entropy(model(x), y))
        step(accelerator, optimizer, model(-x).square().mean())
    return outputs(model)


@idiom
def retain_graph(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    for x, y in loader:
        scores = model(x)
        accelerator.backward(F.cross_entropy(scores, y), retain_graph=True)
        step(accelerator, optimizer, scores.square().mean())
    return outputs(model)


@idiom
def loss_dot_backward(Accelerator):
    model, optimizer, loader = prepared(Accelerator())
    for batch in loader:
        cross_entropy(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs(model)


@idiom
def zero_grad_first(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    for batch in loader:
        loss = cross_entropy(model, batch)
        model.zero_grad(set_to_none=False)
        accelerator.backward(loss)
        optimizer.step()
    return outputs(model)


@idiom
def discard_a_batch(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=batches(16))
    for index, batch in enumerate(loader):
        accelerator.backward(cross_entropy(model, batch))
        if index != 1:
            optimizer.step()
        optimizer.zero_grad()
    return outputs(model)


@idiom
def break_and_continue(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = prepared(accelerator, loader=batches(26))
    for _ in range(2):
        for index, batch in enumerate(loader):
            if index == 1:
                continue
            with accelerator.accumulate(model):
                step(accelerator, optimizer, cross_entropy(model, batch))
            if index == 3:
                break
    return outputs(model)


@idiom
def overfit_one_batch(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    return train(accelerator, model, optimizer, [next(iter(loader))] * 3)


@idiom
def itertools_cycle(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    return train(accelerator, model, optimizer, itertools.islice(itertools.cycle(loader), 7))


@idiom
def endless_generator(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = prepared(accelerator)
    endless = (batch for _ in itertools.count() for batch in loader)
    return train(accelerator, model, optimizer, itertools.islice(endless, 5))


@idiom
def prefetching_wrapper(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    ahead = (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))
    return train(accelerator, model, optimizer, ahead)


@idiom
def prefetching_wrapper_that_converts(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    scaled = ((x / 2, y) for x, y in loader)
    ahead = (batch for batch, _ in itertools.pairwise(itertools.chain(scaled, [None])))
    return train(accelerator, model, optimizer, ahead)


@idiom
def zip_two_loaders(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=batches(15))
    for first, second in zip(loader, accelerator.prepare(batches(20)), strict=False):
        step(accelerator, optimizer, cross_entropy(model, first) + cross_entropy(model, second))
    return outputs(model)


@idiom
def zip_unequal_loaders(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    for first, (x, _) in zip(loader, accelerator.prepare(batches(21, 7)), strict=True):
        step(accelerator, optimizer, cross_entropy(model, first) + model(x).square().mean())
    return outputs(model)


@idiom
def backward_for_each_loader(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    for first, second in zip(loader, accelerator.prepare(batches(21, 7)), strict=True):
        accelerator.backward(cross_entropy(model, first))
        step(accelerator, optimizer, cross_entropy(model, second))
    return outputs(model)


@idiom
def second_loader_between_steps(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    scheduler, other = accelerator.prepare(lr_scheduler.ExponentialLR(optimizer, 0.5), batches(30, 7))
    others, seen = iter(other), []

    def look():
        seen.append(accelerator.gather_for_metrics(next(others)[1]))
        scheduler.step()

    return train(accelerator, model, optimizer, loader, after_step=look), seen, scheduler.get_last_lr()


@idiom
def validation_in_mid_epoch(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = prepared(accelerator, loader=batches(21))
    validation, seen = accelerator.prepare(batches(8, 7)), []

    @torch.no_grad()
    def validate():
        seen.append(torch.cat([accelerator.gather_for_metrics(model(x)) for x, _ in validation]))

    return train(accelerator, model, optimizer, loader, after_step=validate), seen


@idiom
def no_loader(Accelerator):
    accelerator, model = Accelerator(), net()
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    return train(accelerator, model, optimizer, batches())


@idiom
def early_stop_by_trigger(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    for index, batch in enumerate(loader):
        step(accelerator, optimizer, cross_entropy(model, batch))
        if index == 1 and accelerator.is_last_process:
            accelerator.set_trigger()
        if accelerator.check_trigger():
            break
    return outputs(model)


@idiom
def join_uneven_inputs(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    with accelerator.join_uneven_inputs([model], even_batches=False):
        return train(accelerator, model, optimizer, loader)


@idiom
def find_executable_batch_size(Accelerator):
    accelerator = Accelerator()

    @accelerate.find_executable_batch_size(starting_batch_size=6)
    def attempt(batch_size):
        accelerator.free_memory()
        torch.manual_seed(0)
        model, optimizer, loader = prepared(accelerator, loader=batches(11, batch_size))
        for batch in loader:
            loss = cross_entropy(model, batch)
            if batch_size > 5:
                raise RuntimeError("CUDA out of memory.")
            step(accelerator, optimizer, loss)
        return batch_size, outputs(model)

    return attempt()


@idiom
def cross_validation(Accelerator):
    accelerator, results = Accelerator(), []
    for fold in range(2):
        torch.manual_seed(fold)
        results.append(fit(accelerator, loader=DataLoader(Subset(samples(22), range(fold, 22, 2)), 5)))
        accelerator.clear()
    return results


@idiom
def two_accelerators(Accelerator):
    first = fit(Accelerator())
    torch.manual_seed(1)
    return first, fit(Accelerator(gradient_accumulation_steps=2))


@idiom
def accelerator_made_only_to_print(Accelerator):
    accelerator = Accelerator()
    return fit(accelerator, after_step=lambda: Accelerator().print("a step"))


@idiom
def micro_batches(Accelerator):
    accelerator = Accelerator(gradient_accumulation_steps=2, **only_ours(Accelerator, micro_batch_size=1))
    model, optimizer, loader = prepared(accelerator)
    scheduler = accelerator.prepare(lr_scheduler.ExponentialLR(optimizer, 0.5))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return outputs(model), torch.cat([accelerator.gather_for_metrics(y) for _, y in loader])


@idiom
def skip_a_loss_that_is_nan(Accelerator):
    accelerator, data = Accelerator(), samples(15)
    data.tensors[0][5] = math.nan
    model, optimizer, loader = prepared(accelerator, loader=DataLoader(data, 5))
    for batch in loader:
        if (loss := cross_entropy(model, batch)).isfinite():
            step(accelerator, optimizer, loss)
    return outputs(model)
