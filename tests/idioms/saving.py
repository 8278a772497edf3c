"""Ways to save and to resume."""

import pickle
from pathlib import Path

import torch
from accelerate import utils
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

from idioms import idiom
from idioms.parts import (
    batches,
    cross_entropy,
    fit,
    language_model,
    logits,
    net,
    outputs,
    own_loss,
    prepared,
    samples,
    sgd,
    step,
    text_batches,
    train,
)


def trained(accelerator):
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    return model


def tuned(accelerator, model):
    model, optimizer, loader = prepared(accelerator, model, loader=text_batches())
    train(accelerator, model, optimizer, loader, own_loss)
    return accelerator.unwrap_model(model)


def read(accelerator, path, load=load_file):
    accelerator.wait_for_everyone()
    return load(path)


@idiom
def state_dict_on_the_main_rank(Accelerator):
    accelerator = Accelerator()
    model = trained(accelerator)
    if accelerator.is_main_process:
        torch.save(accelerator.unwrap_model(model).state_dict(), "model.pt")
    return read(accelerator, "model.pt", torch.load)


@idiom
def get_state_dict(Accelerator):
    accelerator = Accelerator()
    accelerator.save(accelerator.get_state_dict(trained(accelerator)), "model.pt")
    return read(accelerator, "model.pt", torch.load)


@idiom
def save_model(Accelerator):
    accelerator = Accelerator()
    accelerator.save_model(trained(accelerator), "saved")
    return read(accelerator, "saved/model.safetensors")


@idiom
def pickle_the_model(Accelerator):
    accelerator = Accelerator()
    return outputs(pickle.loads(pickle.dumps(accelerator.unwrap_model(trained(accelerator)))))


@idiom
def save_pretrained(Accelerator):
    accelerator = Accelerator()
    model = tuned(accelerator, language_model(tie_word_embeddings=True))
    model.save_pretrained("saved", is_main_process=accelerator.is_main_process, save_function=accelerator.save)
    return read(accelerator, "saved/model.safetensors")


@idiom
def save_pretrained_on_the_main_rank(Accelerator):
    accelerator = Accelerator()
    model = tuned(accelerator, language_model())
    if accelerator.is_main_process:
        model.save_pretrained("saved")
    return read(accelerator, "saved/model.safetensors")


@idiom
def save_and_merge_lora(Accelerator):
    import peft

    accelerator = Accelerator()
    model = tuned(accelerator, peft.get_peft_model(language_model(), peft.LoraConfig(r=2, target_modules=["v_proj"])))
    if accelerator.is_main_process:
        model.save_pretrained("saved")
    return read(accelerator, "saved/adapter_model.safetensors"), logits(model.merge_and_unload())


@idiom
def checkpoint_by_hand(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    accelerator.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")
    train(accelerator, model, optimizer, loader)
    state = read(accelerator, "state.pt", torch.load)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return train(accelerator, model, optimizer, loader)


@idiom
def optimizer_loaded_before_prepare(Accelerator):
    model = net()
    optimizer = sgd(model.parameters())
    cross_entropy(model, samples()[:]).backward()
    optimizer.step()
    optimizer.zero_grad()
    return fit(Accelerator(), model, lambda _: optimizer)


@idiom
def save_state_and_load_state(Accelerator):
    accelerator = Accelerator(
        project_config=utils.ProjectConfiguration(".", automatic_checkpoint_naming=True, total_limit=1)
    )
    model, optimizer, loader = prepared(accelerator)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.8)
    accelerator.register_for_checkpointing(scheduler)
    for _ in range(2):
        train(accelerator, model, optimizer, loader, after_step=scheduler.step)
        accelerator.save_state()
    train(accelerator, model, optimizer, loader, after_step=scheduler.step)
    accelerator.load_state()
    return (
        train(accelerator, model, optimizer, loader, after_step=scheduler.step),
        accelerator.save_iteration,
        sorted(path.name for path in Path("checkpoints").iterdir()),
    )


@idiom
def resume_a_shuffled_run(Accelerator):
    """Return how far a resumed run is from one that never stopped."""
    results = []
    for resumes in (False, True):
        torch.manual_seed(0)
        accelerator = Accelerator()
        objects = prepared(accelerator, net(nn.Dropout(0.3)), loader=batches(shuffle=True))
        if resumes:
            accelerator.load_state("state")
        else:
            train(accelerator, *objects)
            accelerator.save_state("state")
            accelerator.wait_for_everyone()
        results.append(train(accelerator, *objects))
    return results[0] - results[1]


@idiom
def resume_in_mid_epoch(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, loader=batches(21))
    for index, batch in enumerate(loader):
        step(accelerator, optimizer, cross_entropy(model, batch))
        if index == 1:
            accelerator.save_state("state")
    accelerator.load_state("state")
    return train(accelerator, model, optimizer, accelerator.skip_first_batches(loader, 2))


@idiom
def save_and_load_hooks(Accelerator):
    """As in Diffusers' examples, the hooks take the model out of Accelerate's hands."""
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)

    def save(models, weights, folder):
        if accelerator.is_main_process:
            torch.save(models[0].state_dict(), Path(folder, "own.pt"))
            weights.clear()

    def load(models, folder):
        models.pop().load_state_dict(torch.load(Path(folder, "own.pt")))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    train(accelerator, model, optimizer, loader)
    accelerator.save_state("state")
    train(accelerator, model, optimizer, loader)
    accelerator.load_state("state")
    return train(accelerator, model, optimizer, loader)
