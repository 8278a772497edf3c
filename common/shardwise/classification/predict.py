"""`shardwise predict` for an MNIST or ResNet run: classify images."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from shardwise.checkpoints.model_file import load_model
from shardwise.data.images import ImageFormat, Transform
from shardwise.data.images.load import read_images
from shardwise.errors import ShardwiseError
from shardwise.tasks.predict import check_output, input_path, start_device, writing
from shardwise.utils.files import replacing
from shardwise.utils.formatting import write_csv

TOP = 5
BATCH_IMAGES = 256
BATCH_PIXELS = 16 * 224 * 224  # activations grow with the area
Prediction = dict[str, Any]


@torch.no_grad()
def predict(run: Path, source: str, output: Path) -> str:
    """Write each image's likeliest classes, and return the line that describes them."""
    from shardwise.models.classifiers import rebuild_classifier

    path = input_path(source)
    check_output(output, path, run)
    if output.suffix.lower() not in (".csv", ".json"):
        raise ShardwiseError(f"--output {output} must end in .csv or .json.")
    device = start_device()
    weights, about = load_model(run)
    format = ImageFormat.from_dict(about["image_format"])
    model = rebuild_classifier(about)
    state = model.state_dict()  # has the version notes that some models ask for
    state.clear()
    state.update(weights)
    model.load_state_dict(state)
    model.to(device).eval()

    predictions = _classify(model, read_images(path, format), about["classes"], format, device)
    if (first := next(predictions, None)) is None:
        raise ShardwiseError(f"The input {path} holds no images. To classify a Parquet or IDX file, give the file.")
    count = _save(output, chain([first], predictions))
    if count == 1:
        return f"Wrote {output}: {first['file']} is {first['class']}, with probability {first['probability']:.3f}."
    return f"Wrote {output}: the classes of {count:,} images."


def _classify(
    model: nn.Module,
    images: Iterator[tuple[str, np.ndarray]],
    classes: list[str],
    format: ImageFormat,
    device: torch.device,
) -> Iterator[Prediction]:
    transform = Transform(format, device)
    batch_size = min(max(BATCH_PIXELS // format.size**2, 1), BATCH_IMAGES)
    while batch := list(islice(images, batch_size)):
        names, pixels = zip(*batch, strict=True)
        probabilities = model(_inputs(pixels, transform)).double().softmax(1)[:, : len(classes)].cpu()
        if not probabilities.isfinite().all():
            raise ShardwiseError("The model's outputs are not finite: its training diverged. Train with a lower --lr.")
        values, labels = probabilities.topk(min(TOP, len(classes)))
        for name, row_values, row_labels in zip(names, values.tolist(), labels.tolist(), strict=True):
            top = [
                {"class": classes[label], "probability": float(f"{value:.6g}")}
                for value, label in zip(row_values, row_labels, strict=True)
            ]
            yield {"file": name, **top[0], "top5": top}


def _inputs(pixels: tuple[np.ndarray, ...], transform: Transform) -> Tensor:
    """Transform images into one batch. Small squares come at their own sizes, to be enlarged as in training."""
    by_shape = defaultdict(list)
    for place, image in enumerate(pixels):
        by_shape[image.shape].append(place)
    groups = [transform(torch.from_numpy(np.stack([pixels[at] for at in places]))) for places in by_shape.values()]
    if len(groups) == 1:
        return groups[0]
    return torch.cat(groups)[torch.tensor([*chain.from_iterable(by_shape.values())]).argsort()]


def _save(output: Path, predictions: Iterable[Prediction]) -> int:
    """Write the predictions as they come, and return how many there were."""
    count = 0

    def counted() -> Iterator[Prediction]:
        nonlocal count
        for prediction in tqdm(predictions, unit="image", delay=2, leave=False, disable=None):
            count += 1
            yield prediction

    with writing(output):
        if output.suffix.lower() == ".csv":
            write_csv(output, map(_flat, counted()))
        else:
            _write_json(output, counted())
    return count


def _flat(prediction: Prediction) -> dict[str, Any]:
    row = {key: value for key, value in prediction.items() if key != "top5"}
    for place, choice in enumerate(prediction["top5"][1:], 2):
        row |= {f"{key}_{place}": value for key, value in choice.items()}
    return row


def _write_json(output: Path, predictions: Iterable[Prediction]) -> None:
    with replacing(output) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number, prediction in enumerate(predictions):
            file.write((",\n" if number else "[\n") + json.dumps(prediction, ensure_ascii=False))
        file.write("\n]\n")
