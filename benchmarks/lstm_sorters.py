"""The LSTM's perplexity under each sorter, on the first part of WikiText-2, over seeds."""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure

from measuring import print_header, print_row, run, spread

SETTINGS = {"the paper's": [], "lr 1": ["--lr=1"], "state reset": ["--carry_state=false"]}
SORTERS = {"D-RR": "D-RR", "CD-GraB": "CD-GraB", "as written": "null"}
TOKENS = {"train": 280_000, "valid": 40_000, "test": 40_000}


def copy_beginnings(source: Path, folder: Path) -> None:
    for split, tokens in TOKENS.items():
        lines = (source / f"{split}.txt").read_text(encoding="utf-8").splitlines(keepends=True)
        totals = accumulate(len(line.split()) + 1 for line in lines)
        kept = [line for line, total in zip(lines, totals, strict=True) if total <= tokens]
        (folder / f"{split}.txt").write_text("".join(kept), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="a folder of train.txt, valid.txt and test.txt")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, of one thread each")
    parser.add_argument("--picture", type=Path, default=Path("docs/pictures/lstm-sorters.png"))
    options = parser.parse_args()

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = figure.subplots(1, len(SETTINGS), sharey=True)
    print_header("settings", *(f"{name}, test perplexity" for name in SORTERS))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        copy_beginnings(options.wikitext, Path(folder))
        recipe = [sys.executable, "recipes/lstm.py", f"--data.path={folder}", "--data.max_words=2000"]
        recipe += ["--epochs=12", "--decay_epochs=8"]
        started = {
            (setting, name): [
                pool.submit(run, [*recipe, *flags, f"--sorter={sorter}", f"--seed={seed}"], threads=1)
                for seed in range(options.seeds)
            ]
            for setting, flags in SETTINGS.items()
            for name, sorter in SORTERS.items()
        }
        for setting, axes in zip(SETTINGS, panels, strict=True):
            cells = []
            for name in SORTERS:
                results = [job.result() or sys.exit(1) for job in started[setting, name]]
                cells.append(spread([result["metrics"]["test/perplexity"] for result in results], digits=1))
                curves = [[row["val/perplexity"] for row in r["rows"] if "val/loss" in row] for r in results]
                by_epoch, epochs = list(zip(*curves, strict=True)), range(1, len(curves[0]) + 1)
                axes.plot(epochs, list(map(statistics.mean, by_epoch)), label=name)
                axes.fill_between(epochs, list(map(min, by_epoch)), list(map(max, by_epoch)), alpha=0.2)
            axes.set(title=setting, xlabel="epoch")
            axes.grid(alpha=0.3)
            print_row(setting, *cells)
    panels[0].set_ylabel("validation perplexity")
    panels[0].legend()
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.picture, dpi=80)


if __name__ == "__main__":
    main()
