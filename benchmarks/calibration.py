"""What frozen input ranges cost in accuracy, on Fashion-MNIST and simulated chips.

Each network is trained in float, on inputs of both signs. Ranges come from training rows alone.
"""

from timing import print_header, print_row  # isort: skip

import statistics

import torch
from torch import nn

import analogsim as asim
import analogsim.torch as at

CHIPS = {
    "`pcm`": "pcm",
    "`generic`": "generic",
    "`generic`, unsigned DAC": asim.load_profile("generic", {"dac.coding": "unsigned"}),
    "`fixed8`": "fixed8",
    "`brainscales2`": "brainscales2",
}
SEEDS = range(3)
TRAINING_ROWS, CALIBRATION_ROWS, EPOCHS = 20_000, 1024, 3


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(800, 10))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, 48, 7, stride=7), nn.Embedding(16, 48)
        layer = nn.TransformerEncoderLayer(48, 4, 96, dropout=0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(48, 10)

    def forward(self, x):
        return self.head(self.encoder(self.patches(x).flatten(2).mT + self.places.weight).mean(1))


def images(x, y):
    pixels = torch.tensor(x, dtype=torch.float32).view(-1, 1, 28, 28) / 255
    return (pixels - 0.286) / 0.353, torch.tensor(y).long()


def trained(make, x, y):
    torch.manual_seed(0)
    model = make()
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def percent(model, x, y):
    return (
        100 * float((torch.cat([model(own) for own in x.split(500)]).argmax(1) == y).sum()) / len(y)
    )


@torch.no_grad()
def largest_inputs(model, batches):
    """The usual choice, which clips no input and takes no account of the sums."""
    peaks = {}
    for matrix in (matrices := at.conversion.stay_of(model).matrices):

        def through(_part, array, x, name=matrix.name):
            peaks[name] = max(peaks.get(name, 0), float(abs(x).max()))
            return array(x)

        matrix.through = through
    for batch in batches:
        model(batch)
    for matrix in matrices:
        matrix.through = None
    return peaks


def scores(model, chip, seed, batches, x, y):
    analog = at.convert(model, asim.connect(chip, seed))
    automatic = percent(analog, x, y)
    at.set_input_ranges(analog, largest_inputs(analog, batches))
    largest = percent(analog, x, y)
    at.calibrate(analog, batches)
    return automatic, percent(analog, x, y), largest


if __name__ == "__main__":
    data = asim.load_dataset("/usr/share/datasets/fashion-mnist")
    train = images(data.x_train[:TRAINING_ROWS], data.y_train[:TRAINING_ROWS])
    test, batches = images(data.x_test, data.y_test), train[0][:CALIBRATION_ROWS].split(64)
    print_header("Network (float, %)", "Chip", "Automatic", "`calibrate`", "Largest input")
    for name, make in {"MLP": mlp, "CNN": cnn, "Transformer": Transformer}.items():
        model = trained(make, *train)
        label = f"{name} ({percent(model, *test):.1f})"
        for shown, chip in CHIPS.items():
            each = zip(*(scores(model, chip, seed, batches, *test) for seed in SEEDS), strict=True)
            print_row(label, shown, *(f"{statistics.mean(own):.1f}" for own in each))
            label = ""
