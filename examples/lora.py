"""Fine-tunes a causal language model on a text file with LoRA. It is a plain Accelerate script, but for one import."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from shardwise import Accelerator  # in place of: from accelerate import Accelerator

IGNORED = -100


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("train", type=Path, help="a UTF-8 text file, with one sample on each line")
    parser.add_argument("validation", type=Path, help="another, for the perplexity")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--output", type=Path, default=Path("runs/lora"), help="for state/ and adapter/")
    parser.add_argument("--steps", type=int, default=200, help="optimizer steps in all")
    parser.add_argument("--batch_size", type=int, default=8, help="lines in a batch, over all ranks")
    parser.add_argument("--accumulation", type=int, default=2, help="batches in a step")
    parser.add_argument("--max_length", type=int, default=128, help="tokens kept of each line")
    parser.add_argument("--lr", type=float, default=1e-3, help="the peak learning rate")
    parser.add_argument("--save_every", type=int, default=50, help="steps between saved states")
    parser.add_argument("--stop_at", type=int, help="save and stop after this step")
    parser.add_argument("--resume", action="store_true", help="go on from the state in --output")
    arguments = parser.parse_args()
    if (arguments.output / "state").exists() and not arguments.resume:
        parser.error(f"{arguments.output} holds a run. Give --resume, or another --output.")
    return arguments


def make_loader(path: Path, tokenizer: Any, arguments: argparse.Namespace, shuffle: bool) -> DataLoader:
    """Return batches of a file's lines, padded on the right, with labels that ignore the padding."""
    lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    encoded = tokenizer(lines, truncation=True, max_length=arguments.max_length)["input_ids"] if lines else []
    samples: Any = [{"input_ids": ids} for ids in encoded if len(ids) > 1]
    if not samples:
        raise SystemExit(f"{path} has no line of two tokens or more.")

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        batch = dict(tokenizer.pad(rows, padding_side="right", return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}

    return DataLoader(samples, arguments.batch_size, shuffle=shuffle, collate_fn=collate)


@torch.no_grad()
def perplexity(accelerator: Accelerator, model: torch.nn.Module, loader: DataLoader) -> float:
    """Return e to the mean loss of all tokens but each line's first."""
    model.eval()
    total, tokens = 0.0, 0
    for batch in loader:
        targets = batch["labels"][:, 1:]
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        sums, counts = accelerator.gather_for_metrics((losses.sum(1), (targets != IGNORED).sum(1)))
        total, tokens = total + sums.sum().item(), tokens + counts.sum().item()
    model.train()
    return math.exp(total / tokens)


def main() -> None:
    arguments = parse_arguments()
    accelerator = Accelerator(gradient_accumulation_steps=arguments.accumulation)
    set_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # Dropout inside a GPU's fused attention would depend on the ranks.
    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, attn_implementation="eager")
    base.config.use_cache = False
    model: Any = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.1))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], arguments.lr)
    schedule = get_linear_schedule_with_warmup(optimizer, arguments.steps // 10, arguments.steps)
    train = make_loader(arguments.train, tokenizer, arguments, shuffle=True)
    validation = make_loader(arguments.validation, tokenizer, arguments, shuffle=False)
    model, optimizer, train, validation, scheduler = accelerator.prepare(model, optimizer, train, validation, schedule)

    if arguments.resume:
        accelerator.load_state(arguments.output / "state")
    else:
        accelerator.print(f"perplexity before: {perplexity(accelerator, model, validation):.4f}")
    step, last = schedule.last_epoch, min(arguments.stop_at or arguments.steps, arguments.steps)
    steps_per_epoch = math.ceil(len(train) / arguments.accumulation)
    model.train()
    while step < last:
        done = step % steps_per_epoch * arguments.accumulation
        for batch in accelerator.skip_first_batches(train, done) if done else train:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                if step % arguments.save_every == 0 or step == last:
                    accelerator.save_state(arguments.output / "state")
                    accelerator.print(f"saved step {step}")
                if step == last:
                    break

    if step == arguments.steps:
        accelerator.print(f"perplexity after: {perplexity(accelerator, model, validation):.4f}")
        accelerator.unwrap_model(model).save_pretrained(
            arguments.output / "adapter",
            is_main_process=accelerator.is_main_process,
            state_dict=accelerator.get_state_dict(model),
        )
    accelerator.end_training()


if __name__ == "__main__":
    main()
