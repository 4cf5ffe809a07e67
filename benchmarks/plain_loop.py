"""nnU-Net's 3D network in plain PyTorch, trained and run as a careful user would write it, to compare with on a GPU.

    python benchmarks/plain_loop.py MODEL IMAGE MASK DEVICE

That predicts one CT. It is easier on the host than nnU-Net is: training has no augmentation, and a prediction resamples
linearly on the GPU.
"""

import math
import sys
from collections.abc import Callable
from itertools import combinations, product

import nibabel as nib
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

WIDTHS = (32, 64, 128, 256, 320, 320)
SPACING = 1.5
CLIP = (-1000.0, 1000.0)
MEAN = 0.0
STD = 400.0


class Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv3d(channels, width, 3, stride, 1)
        self.norm = nn.InstanceNorm3d(width, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu_(self.norm(self.conv(x)))


class Network(nn.Module):
    """Its parameters have Segwright's names, so that both can load one file."""

    def __init__(self, outputs: int, side_heads: int = 0) -> None:
        super().__init__()
        stages = list(zip((1, *WIDTHS), WIDTHS, strict=False))
        self.encoder = nn.ModuleList(nn.Sequential(Block(a, b, 1 + (a > 1)), Block(b, b)) for a, b in stages)
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in stages[1:])
        self.decoder = nn.ModuleList(nn.Sequential(Block(2 * a, a), Block(a, a)) for a in WIDTHS[:-1])
        self.head = nn.Conv3d(WIDTHS[0], outputs, 1)
        self.side_head = nn.ModuleList(nn.Conv3d(width, outputs, 1) for width in WIDTHS[1 : 1 + side_heads])

    def forward(self, x: Tensor) -> list[Tensor]:
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        features = []
        for stage in reversed(range(len(self.decoder))):
            x = self.decoder[stage](torch.cat([self.up[stage](x), skips[stage]], 1))
            features.insert(0, x)
        return [head(x) for head, x in zip([self.head, *self.side_head], features, strict=False)]


def dice_and_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    scores = logits.softmax(1)[:, 1:]
    truth = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, labels, True)[:, 1:]
    axes = (2, 3, 4)
    dice = (2 * (scores * truth).sum(axes) + 1e-5) / (scores.sum(axes) + truth.sum(axes) + 1e-5)
    return functional.cross_entropy(logits, labels[:, 0]) - dice.mean()


def make_step(classes: int, side: int, device: torch.device, *, compiles: bool) -> Callable[[], None]:
    """Return a training step on two patches that are on the device already."""
    torch.backends.cudnn.benchmark = True
    network = Network(classes, side_heads=3).to(device)
    if compiles:
        network.compile()
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.99, weight_decay=3e-5, nesterov=True)
    is_cuda = device.type == "cuda"
    scaler = torch.GradScaler(enabled=is_cuda)
    images = torch.randn(2, 1, side, side, side, device=device)
    labels = [torch.randint(classes, (2, 1, *[side // 2**level] * 3), device=device) for level in range(4)]

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=is_cuda):
            pairs = enumerate(zip(network(images), labels, strict=True))
            loss = sum(dice_and_cross_entropy(*pair) / 2**level for level, pair in pairs)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(network.parameters(), 12)
        scaler.step(optimizer)
        scaler.update()

    return step


def sum_windows(network: Network, image: Tensor, side: int) -> Tensor:
    """Return the logits of windows that overlap by half, each mirrored eight ways, blended by a Gaussian."""
    line = torch.exp(-((torch.arange(side, device=image.device) - side // 2) ** 2) / (2 * (side / 8) ** 2))
    weights = line[:, None, None] * line[:, None] * line
    sums = image.new_zeros(network.head.out_channels, *image.shape)
    totals = torch.zeros_like(image)
    starts = [np.linspace(0, n - side, math.ceil(2 * (n - side) / side) + 1).round().astype(int) for n in image.shape]
    flips = [axes for count in range(4) for axes in combinations((2, 3, 4), count)]
    for corner in product(*starts):
        box = tuple(slice(start, start + side) for start in corner)
        with torch.autocast("cuda", enabled=image.is_cuda):
            logits = sum(network(image[box][None, None].flip(axes))[0].flip(axes) for axes in flips)
        sums[:, *box] += logits[0] * weights
        totals[box] += weights
    return sums.div_(totals)


@torch.inference_mode()
def predict(model: str, source: str, target: str, device: str, side: str = "128") -> None:
    torch.backends.cudnn.benchmark = True
    weights = {name.removeprefix("model/"): tensor for name, tensor in load_file(model).items()}
    network = Network(len(weights["head.bias"])).to(device).eval()
    network.load_state_dict(weights)
    scan = nib.load(source)
    voxels = torch.from_numpy(np.asarray(scan.dataobj).T.copy()).to(device).float()
    shape = [round(n * size / SPACING) for n, size in zip(voxels.shape, scan.header.get_zooms()[::-1], strict=True)]
    image = functional.interpolate((voxels.clamp(*CLIP)[None, None] - MEAN) / STD, shape, mode="trilinear")[0, 0]
    best = torch.full_like(voxels, -math.inf)
    mask = torch.zeros_like(voxels, dtype=torch.uint8)
    for index, logits in enumerate(sum_windows(network, image, int(side))):
        resized = functional.interpolate(logits[None, None], voxels.shape, mode="trilinear")[0, 0]
        mask.masked_fill_(resized > best, index)
        torch.maximum(best, resized, out=best)
    nib.save(nib.Nifti1Image(mask.cpu().numpy().T, scan.affine), target)


if __name__ == "__main__":
    predict(*sys.argv[1:])
