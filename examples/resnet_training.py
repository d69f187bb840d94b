"""Train a ResNet on WebDataset shards of `jpg` and `cls`, on a GPU if there is one.

    python examples/resnet_training.py                    # handwritten digits, a small network
    python examples/resnet_training.py --decode each      # the same, one image at a time
    python examples/resnet_training.py --train 'train-{0000..1023}.tar' --val 'val-{00..63}.tar'

Needs the extras `torch`, `image` and `examples`, and `cuda12` or `cuda13` for a GPU.
"""

import argparse
import io
import tarfile
import tempfile
import time
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import asyncpipe as ap
from asyncpipe import image


@dataclass(frozen=True)
class Task:
    size: tuple[int, int]
    scale: tuple[float, float]
    flip: bool
    classes: int
    widths: tuple[int, ...]  # Of each residual block.
    batch: int


IMAGENET = Task((224, 224), (0.08, 1), True, 1000, (64, 64, 128, 128, 256, 256, 512, 512), 256)
DIGITS = Task((32, 32), (0.7, 1), False, 10, (16, 32), 32)


def decode_batches(samples, task, training):
    """One stage for the whole recipe. With a GPU, the JPEGs are decoded there."""
    augment = {"crop": "random", "scale": task.scale, "flip": task.flip, "brightness": 0.2}
    batches = samples.batch(task.batch).prefetch(executor="process")  # Reads the files in a worker.
    return batches.decode_images(
        task.size,
        input_col=0,
        **(augment if training else {"crop": "center", "fraction": 0.875}),
        mean=image.IMAGENET_MEAN,
        std=image.IMAGENET_STD,
        layout="CHW",
        framework="torch",
        seed=0,
        on_error="skip",
    )


def decode_each(samples, task, training):
    """Plain functions on a worker's threads, where any step of your own fits in between."""
    prepare = partial(prepare_image, task=task, training=training)
    return (
        samples.random_map(prepare, input_col=0, executor="thread", seed=0, on_error="skip")
        .batch(task.batch)
        .prefetch(executor="process", device="auto", framework="torch")
    )


def prepare_image(data, rng, *, task, training):
    pixels = image.decode(data)
    if training:
        pixels = image.random_resized_crop(pixels, rng, task.size, scale=task.scale)
        pixels = image.random_flip(pixels, rng) if task.flip else pixels
        pixels = image.random_brightness(pixels, rng, 0.2)
    else:
        pixels = image.center_crop(pixels, task.size, fraction=0.875)
    return image.normalize(pixels, layout="CHW")


def read(shards, training):
    files = ap.list_files(shards)
    samples = (files.shuffle(seed=0) if training else files).interleave(ap.read_webdataset)
    samples = samples.map(lambda sample: (sample["jpg"], int(sample["cls"])))
    return samples.shuffle(1000, seed=0) if training else samples


def convolution(inputs, outputs, kernel, stride=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet(task):
    """ResNet-18, given ImageNet's widths."""
    widths = task.widths
    stem = [convolution(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = map(Block, widths[:1] + widths, widths)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], task.classes)]
    return nn.Sequential(*stem, *blocks, *head)


def train(task, training, validation, epochs):
    torch.manual_seed(0)
    with validation.iterate() as run:
        device = next(run)[0].device  # Wherever "auto" delivers.
    model = resnet(task).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in range(epochs):
        model.train()
        count, began = 0, time.perf_counter()
        for images, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            count += len(labels)
        rate = count / (time.perf_counter() - began)
        schedule.step()
        score = accuracy(model, validation)
        print(f"epoch {epoch}: accuracy {score:.3f}, {rate:,.0f} images a second on {device}")


@torch.no_grad()
def accuracy(model, batches):
    model.eval()
    hits = [model(images).argmax(1) == labels for images, labels in batches]
    return torch.cat(hits).float().mean().item()


def write_digits(folder):
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for shard, name in enumerate(["val-0", "train-0", "train-1", "train-2", "train-3"]):
        with tarfile.open(f"{folder}/{name}.tar", "w") as tar:
            for index in range(shard, len(digits.target), 5):
                picture = Image.fromarray((15 * digits.images[index]).astype("uint8"))
                picture.resize((48, 48)).save(jpeg := io.BytesIO(), "JPEG")
                for suffix, data in ("jpg", jpeg.getvalue()), ("cls", b"%d" % digits.target[index]):
                    member = tarfile.TarInfo(f"{index}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return f"{folder}/train-*.tar", f"{folder}/val-*.tar"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", help="ImageNet-style shards: a path, URL, glob or brace range")
    parser.add_argument("--val", help="the validation shards")
    parser.add_argument("--decode", choices=["batches", "each"], default="batches")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    if bool(options.train) != bool(options.val):
        parser.error("give both --train and --val, or neither")
    task = IMAGENET if options.train else DIGITS
    if task is DIGITS:
        torch.set_num_threads(1)  # So small a network only loses by more.
    decode = decode_batches if options.decode == "batches" else decode_each
    with tempfile.TemporaryDirectory() as folder:
        shards = (options.train, options.val) if options.train else write_digits(folder)
        training = decode(read(shards[0], True), task, True)
        validation = decode(read(shards[1], False), task, False)
        train(task, training, validation, options.epochs)


if __name__ == "__main__":
    main()
