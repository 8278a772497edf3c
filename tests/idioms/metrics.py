"""Ways to collect results from the ranks."""

import json
from functools import partial
from pathlib import Path

import accelerate
import torch
from accelerate import utils
from torch.nn import functional as F

from idioms import idiom
from idioms.parts import (
    batches,
    cross_entropy,
    language_model,
    net,
    outputs,
    own_loss,
    prepared,
    text_batches,
    train,
)


def evaluated(accelerator, result_of, loader=None):
    model, loader = accelerator.prepare(net().eval(), batches() if loader is None else loader)
    with torch.no_grad():
        return [result_of(model(x), y) for x, y in loader]


@idiom
def gather_predictions(Accelerator):
    accelerator = Accelerator()
    return evaluated(
        accelerator, lambda scores, y: accelerator.gather_for_metrics((scores.argmax(1), {"scores": scores, "y": y}))
    )


@idiom
def gather_a_ragged_batch(Accelerator):
    accelerator = Accelerator()
    return evaluated(accelerator, lambda scores, y: accelerator.gather(scores))


@idiom
def gather_a_count(Accelerator):
    accelerator = Accelerator()
    return evaluated(accelerator, lambda scores, y: accelerator.gather_for_metrics((scores.argmax(1) == y).sum()).sum())


@idiom
def gather_a_float_sum(Accelerator):
    accelerator = Accelerator()
    return evaluated(
        accelerator,
        lambda scores, y: accelerator.gather(scores.sum()).sum() / accelerator.gather(torch.tensor([len(y)])).sum(),
    )


@idiom
def gather_a_repeated_loss(Accelerator):
    accelerator = Accelerator()
    return torch.cat(
        evaluated(accelerator, lambda scores, y: accelerator.gather_for_metrics(F.cross_entropy(scores, y).repeat(5)))
    ).mean()


@idiom
def mean_loss_over_len_loader(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    validation = accelerator.prepare(batches(23, 10))
    with torch.no_grad():
        return sum(accelerator.gather(cross_entropy(model, batch)).mean().item() for batch in validation) / len(
            validation
        )


@idiom
def perplexity(Accelerator):
    accelerator = Accelerator()
    model, loader = accelerator.prepare(language_model().eval(), text_batches())
    with torch.no_grad():
        return (
            torch.cat([accelerator.gather_for_metrics(model(**batch).loss.repeat(5)) for batch in loader]).mean().exp()
        )


@idiom
def gather_strings(Accelerator):
    accelerator = Accelerator()
    return evaluated(accelerator, lambda scores, y: accelerator.gather_for_metrics([f"class {label}" for label in y]))


@idiom
def gather_records_as_objects(Accelerator):
    accelerator = Accelerator()
    return evaluated(
        accelerator,
        lambda scores, y: accelerator.gather_for_metrics(
            [{"y": label} for label in y.tolist()], use_gather_object=True
        ),
    )


@idiom
def gather_a_dict_as_an_object(Accelerator):
    accelerator = Accelerator()
    return evaluated(
        accelerator,
        lambda scores, y: accelerator.gather_for_metrics({"y": y.tolist()}, use_gather_object=True),
        batches(10),
    )


@idiom
def gather_selected_rows(Accelerator):
    accelerator = Accelerator()
    return evaluated(accelerator, lambda scores, y: accelerator.gather(scores[y > 0]), batches(21))


@idiom
def gather_after_the_loop(Accelerator):
    accelerator = Accelerator()
    return accelerator.gather(torch.cat(evaluated(accelerator, lambda scores, y: scores, batches(13)))).mean(0)


@idiom
def totals_reduced_after_the_loop(Accelerator):
    accelerator = Accelerator()
    return accelerator.reduce(sum(evaluated(accelerator, lambda scores, y: scores.sum(0), batches(13))))


@idiom
def totals_reduced_after_a_tiny_batch(Accelerator):
    accelerator = Accelerator()
    return accelerator.reduce(sum(evaluated(accelerator, lambda scores, y: scores.sum(0))))


@idiom
def epoch_loss_reduced_after_the_loop(Accelerator):
    accelerator = Accelerator()
    return accelerator.reduce(sum(evaluated(accelerator, F.cross_entropy, batches(13))) / 3, "mean")


@idiom
def reduce_in_the_loop(Accelerator):
    accelerator = Accelerator()
    return evaluated(
        accelerator,
        lambda scores, y: (
            accelerator.reduce(scores.mean(), "mean"),
            accelerator.reduce(y.bincount(minlength=3), "sum"),
        ),
    )


@idiom
def pad_across_processes(Accelerator):
    accelerator = Accelerator()
    padded = (
        accelerator.pad_across_processes(batch["input_ids"], dim=1) for batch in accelerator.prepare(text_batches())
    )
    return [accelerator.gather_for_metrics(ids) for ids in padded]


@idiom
def split_between_processes(Accelerator):
    accelerator = Accelerator()
    with accelerator.split_between_processes(list("abcde")) as prompts:
        return utils.gather_object([prompt.upper() for prompt in prompts])


@idiom
def evaluation_on_the_main_rank(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    result = outputs(accelerator.unwrap_model(model)).tolist() if accelerator.is_main_process else None
    accelerator.wait_for_everyone()
    return utils.broadcast_object_list([result])


@idiom
def inference_mode(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator)
    with torch.inference_mode():
        before = [accelerator.gather_for_metrics(model(x)) for x, _ in loader]
    return before, train(accelerator, model, optimizer, loader)


@idiom
def generate(Accelerator):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, language_model(eos_token_id=None), loader=text_batches())
    train(accelerator, model, optimizer, loader, own_loss)
    generate = partial(accelerator.unwrap_model(model).generate, max_new_tokens=2, do_sample=False)
    return [accelerator.gather_for_metrics(generate(batch["input_ids"][:, :2])) for batch in loader]


@idiom
def trackers(Accelerator):
    class Lines(accelerate.tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "lines", False, None

        @accelerate.tracking.on_main_process
        def store_init_configuration(self, values):
            self.log(values)

        @accelerate.tracking.on_main_process
        def log(self, values, step=None):
            with Path("log").open("a") as file:
                print(json.dumps([step, values]), file=file)

    accelerator = Accelerator(log_with=Lines(), project_dir=".")
    accelerator.init_trackers("project", {"lr": 0.2})
    for at, loss in enumerate(evaluated(accelerator, lambda scores, y: accelerator.gather(scores.mean()).mean())):
        accelerator.log({"loss": loss.item()}, step=at)
    accelerator.wait_for_everyone()
    name = accelerator.get_tracker("lines").name if accelerator.is_main_process else "lines"
    accelerator.end_training()
    return name, list(map(json.loads, Path("log").read_text().splitlines()))


@idiom
def gather_counts_by_class(Accelerator):
    accelerator = Accelerator()
    return evaluated(
        accelerator, lambda scores, y: accelerator.gather_for_metrics(y.bincount(minlength=3)[None]).sum(0)
    )


@idiom
def gather_a_loss_with_class_weights(Accelerator):
    accelerator, weights = Accelerator(), torch.tensor([0.2, 1.0, 3.0])
    return evaluated(accelerator, lambda scores, y: accelerator.gather(F.cross_entropy(scores, y, weights)).mean())
