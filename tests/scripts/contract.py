"""Many small trainings in one launch. test_backends.py compares what this saves with plain PyTorch."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import several
import torch
import toy
from several import forget_accelerator
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from shardwise import Accelerator, warmup_cosine
from shardwise.distributed.collectives import from_each_rank, rank
from shardwise.run.stopping import Stop

PROBE = torch.linspace(-1, 1, 12).view(4, 3)
SCENARIOS = {
    "ragged": {"samples": 9},  # the last batch leaves a rank with nothing
    "8x1": {"batch": 8},
    "2x4": {"batch": 8, "micro_batch_size": 1},
    "uneven_accumulation": {"batch": 7, "micro_batch_size": 2},
    "accelerate_accumulation": {"batch": 8, "gradient_accumulation_steps": 2},
    "clip_norm": {"clip_norm": 0.01, "micro_batch_size": 1},
    "clip_call": {"clip_call": 0.01, "micro_batch_size": 1},
    "steep": {"scale": 100.0, "lr": 1e-4},
    "distributed_sampler": {"sampler": True},
}


def train(
    samples=19, batch=4, lr=0.05, scale=1.0, clip_call=None, clipper=None, sampler=False, save_to=None, **options
):
    """A stock Accelerate script, but for the import."""
    forget_accelerator()
    accelerator = Accelerator(**options)
    torch.manual_seed(accelerator.process_index)  # the ranks must end up with rank 0's weights
    model, data = toy.Net(), toy.Points(samples)
    optimizer = torch.optim.SGD(toy.groups(model), lr, momentum=0.9)
    order = {"shuffle": True}
    if sampler:
        order = {"sampler": DistributedSampler(data, accelerator.num_processes, accelerator.process_index)}
    loader = DataLoader(data, batch // options.get("gradient_accumulation_steps", 1), **order)
    scheduler = warmup_cosine(optimizer, 2 * -(-samples // batch), warmup_steps=2)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    batches, rates, norms, indices = [], [], [], []
    for _ in range(2):
        for index, x, y in loader:
            with accelerator.accumulate(model):
                if accelerator.gradient_accumulation_steps == 1:
                    optimizer.zero_grad()  # which must keep the earlier micro-batches' gradients
                accelerator.backward(scale * (model(x) - y).square().mean())
                indices += accelerator.gather_for_metrics(index).tolist()
                if accelerator.sync_gradients:
                    batches, rates, indices = [*batches, indices], [*rates, scheduler.get_last_lr()[0]], []
                    if clip_call:
                        norms.append(float((clipper or accelerator.clip_grad_norm_)(model.parameters(), clip_call)))
                optimizer.step()
                scheduler.step()
                if accelerator.gradient_accumulation_steps > 1:
                    optimizer.zero_grad()
    with torch.no_grad():
        outputs = from_each_rank(model(PROBE))
    if save_to:
        accelerator.save_model(model, save_to)
    return {"batches": batches, "rates": rates, "norms": norms, "outputs": outputs}


def gather_values():
    forget_accelerator()
    accelerator, gathered = Accelerator(), {}
    for count in (1, 11, 9):
        loader = accelerator.prepare(DataLoader(TensorDataset(torch.arange(float(count))), 5))
        parts = [accelerator.gather_for_metrics((values, values.mean())) for (values,) in loader]
        gathered[count] = torch.cat([values for values, _ in parts]), [mean.mean().item() for _, mean in parts]
    return gathered


def toy_run(output, precision="no", **settings):
    forget_accelerator()
    with several.without_pictures(), suppress(Stop):
        return toy.main(toy.Config(output=output, **settings), mixed_precision=precision)


def main(folder):
    results = {name: train(**scenario) for name, scenario in SCENARIOS.items()}
    results["saved"] = train(save_to=folder / "saved")
    results["torch_clipping"] = train(clip_call=0.01, clipper=torch.nn.utils.clip_grad_norm_)
    results["gathered"] = gather_values()
    toy_run(folder / "plain")
    toy_run(folder / "early", score_sign=-1, patience=1, epochs=5)
    toy_run(folder / "recomputed", dropout=0.3, activation_checkpointing=True)
    for precision in ("no", "bf16", "fp16"):
        _, net = toy_run(folder / f"{precision}-unbroken", precision, dropout=0.3)
        results[precision] = net.hidden_dtype
        for stop in (9, None):
            toy_run(folder / f"{precision}-resumed", precision, dropout=0.3, stop_at_step=stop)
    toy_run(folder / "fp16-sgd", "fp16", optimizer="sgd", epochs=1, stop_at_step=1)
    toy_run(folder / "handed-over", "bf16", optimizer="sgd", stop_at_step=9)
    if rank() == 0:
        torch.save(results, folder / "results.pt")
    for command in json.loads(sys.argv[2]):
        several.run(*command)
    several.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
