"""The benchmark rows of the GPU check: a stock script and a recipe for each, at full size and at a rehearsal's."""

from dataclasses import dataclass

from weather_sizes import noise_file


@dataclass
class Row:
    stock: list
    """The plain script's command. The tuned one adds `tuning`."""
    recipe: list
    precision: str
    """Of all three sides: tf32 or bf16."""
    tuning: str = "--tuned=default"
    over_plain: float = 0
    over_tuned: float = 0
    samples_per_second: float = 0
    """This and the two ratios are the targets on an H100."""
    is_large: bool = False
    """Whether two sides that warm up at once could fill the card."""

    def command(self, side: str) -> list:
        if side != "recipe":
            return [*self.stock, f"--precision={self.precision}", *([self.tuning] if side == "tuned" else [])]
        return [*self.recipe, *_PRECISIONS[self.precision]]


_PRECISIONS = {"tf32": ["--tf32=true", "--mixed_precision=null"], "bf16": ["--mixed_precision=bf16"]}
_SMALL = {"tuning": "--tuned=reduce-overhead", "over_plain": 5, "over_tuned": 2}
_CAPTURED, _COMPILED = "--cuda_graphs=true", "--compile=true"


def _tfno(modes: int, width: int, batch: int, grid: int, samples: int) -> tuple[list, list]:
    sizes = {"modes": modes, "width": width, "batch": batch, "grid": grid, "samples": samples}
    return ["benchmarks/stock_tfno.py", *(f"--{name}={value}" for name, value in sizes.items())], [
        *("recipes/tfno.py", f"--model.n_modes=[{modes},{modes}]", f"--model.hidden_channels={width}"),
        *(f"--batch_size={batch}", f"--data.train_resolution={grid}", f"--data.generated_train_samples={samples}"),
        *(f"--data.test_resolutions=[{grid}]", "--data.generated_test_samples=1", _CAPTURED),
    ]


def tfno(tiny: bool) -> Row:
    return Row(*(_tfno(4, 4, 2, 8, 20) if tiny else _tfno(16, 32, 32, 16, 1280)), "tf32", **_SMALL)


def tfno_128(tiny: bool) -> Row:
    stock, recipe = _tfno(4, 4, 2, 8, 20) if tiny else _tfno(16, 64, 16, 128, 160)
    return Row(stock, [*recipe, _COMPILED], "tf32", over_tuned=2)


def lstm(tiny: bool) -> Row:
    words, steps = (50, 10) if tiny else (33278, 400)
    stock = ["benchmarks/stock_lstm.py", "--streams=16", f"--words={words}", f"--steps={steps}"]
    data = [f"--data.generated_tokens={16 * 35 * steps}", f"--data.generated_words={words}"]
    return Row(stock, ["recipes/lstm.py", *data, _CAPTURED], "tf32", **_SMALL)


def mnist(tiny: bool) -> Row:
    batch, steps = (2, 10) if tiny else (64, 500)
    stock = ["benchmarks/stock_mnist.py", f"--batch={batch}", f"--steps={steps}"]
    recipe = ["recipes/mnist.py", f"--batch_size={batch}", f"--data.generated_train_samples={batch * steps}"]
    return Row(stock, [*recipe, _CAPTURED], "tf32", **_SMALL)


def resnet(tiny: bool) -> Row:
    name, side, batch = ("resnet18", 8, 2) if tiny else ("resnet50", 224, 256)
    stock = ["benchmarks/stock_resnet.py", f"--model={name}", f"--side={side}", f"--batch={batch}", "--steps=60"]
    recipe = [
        *("recipes/resnet.py", "--config=recipes/configs/resnet/imagenet_size.yaml", f"--model.name={name}"),
        *(f"--image_size={side}", f"--batch_size={batch}", f"--micro_batch_size={batch}"),
        *(f"--data.generated_train_samples={60 * batch}", *(["--model.width=4"] if tiny else []), _COMPILED),
    ]
    # Most CPUs are very slow at bf16 convolutions.
    return Row(stock, recipe, "tf32" if tiny else "bf16", samples_per_second=4500)


def graphcast(tiny: bool) -> Row:
    sizes = {"latent_size": 8, "gnn_msg_steps": 1, "mesh_size": 1}
    sizes = sizes if tiny else {"latent_size": 512, "gnn_msg_steps": 16, "mesh_size": 5}
    data = noise_file(7, 30) if tiny else noise_file(181, 80)
    stock = ["benchmarks/stock_graphcast_training.py", f"--data={data}"]
    stock += [f"--{name}={value}" for name, value in sizes.items()]
    recipe = ["recipes/graphcast.py", f"--data.path={data}", "--batch_size=1", f"--data.workers={0 if tiny else 4}"]
    recipe += [*(f"--model.{name}={value}" for name, value in sizes.items()), _COMPILED]
    return Row(stock, recipe, "bf16", over_tuned=2, samples_per_second=1 / 0.03, is_large=True)


ROWS = {row.__name__: row for row in (tfno, tfno_128, lstm, mnist, resnet, graphcast)}
