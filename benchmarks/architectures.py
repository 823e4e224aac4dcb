"""The benchmark models as torch modules. Only those with trained weights need transformers."""

import torch
from torch import nn
from torch.nn import functional

CLASSES = 1000


def conv(inputs, outputs, kernel, stride=1, groups=1, activation=nn.ReLU):
    """A convolution, its batch norm and its activation."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        activation(),
    )


def classifier(width):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)]


class Residual(nn.Module):
    def __init__(self, *branch, shortcut=None):
        super().__init__()
        self.branch = nn.Sequential(*branch)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def resnet(depths, bottleneck):
    layers, width = [conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        inner = 64 << stage
        outer = 4 * inner if bottleneck else inner
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                branch = [conv(width, inner, 1), conv(inner, inner, 3, stride)]
            else:
                branch = [conv(width, inner, 3, stride)]
            branch.append(conv(inner, outer, 1 if bottleneck else 3, activation=nn.Identity))
            shortcut = None
            if width != outer:
                shortcut = conv(width, outer, 1, stride, activation=nn.Identity)
            layers += [Residual(*branch, shortcut=shortcut), nn.ReLU()]
            width = outer
    return nn.Sequential(*layers, *classifier(width))


class SqueezeExcite(nn.Module):
    def __init__(self, width, squeezed):
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(width, squeezed, 1),
            nn.SiLU(),
            nn.Conv2d(squeezed, width, 1),
            nn.Sigmoid(),
        )

    def forward(self, x):
        return x * self.gate(x)


def inverted_residuals(stages, activation, excite):
    """MobileNetV2 and EfficientNet. A stage is (expansion, width, blocks, stride, kernel)."""
    layers, width = [conv(3, 32, 3, 2, activation=activation)], 32
    for expansion, outer, blocks, first_stride, kernel in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            inner = width * expansion
            branch = [conv(width, inner, 1, activation=activation)] if expansion > 1 else []
            branch.append(conv(inner, inner, kernel, stride, inner, activation))
            if excite:
                branch.append(SqueezeExcite(inner, width // 4))
            branch.append(conv(inner, outer, 1, activation=nn.Identity))
            layers += [Residual(*branch)] if stride == 1 and width == outer else branch
            width = outer
    return nn.Sequential(*layers, conv(width, 1280, 1, activation=activation), *classifier(1280))


def mobilenet_v2():
    widths, blocks = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
    stages = zip((1,) + (6,) * 6, widths, blocks, (1, 2, 2, 2, 1, 2, 1), (3,) * 7, strict=True)
    return inverted_residuals(stages, nn.ReLU6, excite=False)


def efficientnet_b0():
    widths, blocks = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    strides, kernels = (1, 2, 2, 2, 1, 2, 1), (3, 3, 5, 3, 5, 5, 3)
    stages = zip((1,) + (6,) * 6, widths, blocks, strides, kernels, strict=True)
    return inverted_residuals(stages, nn.SiLU, excite=True)


class DenseBlock(nn.Module):
    GROWTH = 32

    def __init__(self, width, depth):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(inputs),
                nn.ReLU(),
                conv(inputs, 4 * self.GROWTH, 1),
                nn.Conv2d(4 * self.GROWTH, self.GROWTH, 3, padding=1, bias=False),
            )
            for inputs in range(width, width + depth * self.GROWTH, self.GROWTH)
        )

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet_121():
    layers, width = [conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            layers += [nn.Conv2d(width, width // 2, 1, bias=False), nn.AvgPool2d(2)]
            width //= 2
        layers.append(DenseBlock(width, depth))
        width += depth * DenseBlock.GROWTH
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, *classifier(width))


class UNet(nn.Module):
    """One level of a U-Net, with the levels below it."""

    def __init__(self, inputs, width, levels):
        super().__init__()
        self.encode = self.double_conv(inputs, width)
        below = (
            UNet(width, 2 * width, levels - 1) if levels > 1 else self.double_conv(width, 2 * width)
        )
        self.below = nn.Sequential(
            nn.MaxPool2d(2), below, nn.ConvTranspose2d(2 * width, width, 2, 2)
        )
        self.decode = self.double_conv(2 * width, width)

    @staticmethod
    def double_conv(inputs, width):
        return nn.Sequential(conv(inputs, width, 3), conv(width, width, 3))

    def forward(self, x):
        skip = self.encode(x)
        return self.decode(torch.cat([skip, self.below(skip)], 1))


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        split = (*x.shape[:2], self.heads, self.head_width)
        parts = [part(x).view(split).transpose(1, 2) for part in (self.query, self.key, self.value)]
        mixed = functional.scaled_dot_product_attention(*parts)
        return self.out(mixed.transpose(1, 2).flatten(2))


class ViT(nn.Module):
    def __init__(self, width=192, heads=3, depth=12, patch=16, side=224):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, (side // patch) ** 2 + 1, width) / 4)
        self.blocks = nn.Sequential()
        for _ in range(depth):
            perceptron = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
            self.blocks.append(Residual(nn.LayerNorm(width), Attention(width, heads)))
            self.blocks.append(Residual(nn.LayerNorm(width), *perceptron))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), patches], 1)
        return self.head(self.norm(self.blocks(tokens + self.positions))[:, 0])


class Pretrained(nn.Module):
    """A model from Hugging Face that returns only its first output."""

    def __init__(self, kind, repository):
        import transformers

        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(repository)

    def forward(self, *feeds):
        return self.model(*feeds)[0]


def calibrate(model):
    """Give each norm uneven factors and true statistics, so that activations stay near 1."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            nn.init.uniform_(layer.weight, 0.5, 1.0)
            nn.init.uniform_(layer.bias, 0.0, 0.5)
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(torch.randn(2, 3, 224, 224))


BUILDERS = {
    "resnet50": lambda: Pretrained("ResNetForImageClassification", "microsoft/resnet-50"),
    "minilm": lambda: Pretrained("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50-random": lambda: resnet((3, 4, 6, 3), bottleneck=True),
    "resnet18": lambda: resnet((2, 2, 2, 2), bottleneck=False),
    "mobilenetv2": mobilenet_v2,
    "efficientnet": efficientnet_b0,
    "densenet": densenet_121,
    "unet": lambda: nn.Sequential(UNet(3, 32, levels=4), nn.Conv2d(32, 2, 1)),
    "vit": ViT,
}


def build(name):
    """The model in eval mode, with the same weights each time."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = BUILDERS[name]()
        if not isinstance(model, Pretrained):
            calibrate(model)
    return model.eval()
