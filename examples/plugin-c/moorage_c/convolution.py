"""The tuned kernel: a channels-last convolution that makes `LANES` channels at a time."""

import numpy as np

from moorage.plugins import compiler as c
from moorage_c.nests import statements

LANES = 8
EXTRAS = {"scalar": "0", "channel": "m", "full": "pixel * pitch + m"}
KERNEL = """
const int64_t N = a[0], C = a[1], H = a[2], W = a[3], M = a[4], OH = a[5], OW = a[6];
const int64_t KH = a[7], KW = a[8], pitch = a[9];
const int64_t *stride = a + 10, *dilation = a + 12, *before = a + 14;
float *output = b[0], *input = b[1], *weights = b[2];
for (int64_t pixel = 0; pixel < N * OH * OW; pixel++)
for (int64_t first = 0; first < M; first += LANES) {
    int64_t n = pixel / (OH * OW), oy = pixel / OW % OH, ox = pixel % OW;
    float sums[LANES] = {0};
    for (int64_t ky = 0; ky < KH; ky++)
    for (int64_t kx = 0; kx < KW; kx++) {
        int64_t y = oy * stride[0] + ky * dilation[0] - before[0];
        int64_t x = ox * stride[1] + kx * dilation[1] - before[1];
        if (y < 0 || y >= H || x < 0 || x >= W) continue;
        const float *from = input + ((n * H + y) * W + x) * C;
        const float *taps = weights + (first * KH * KW + (ky * KW + kx) * LANES) * C;
        for (int64_t k = 0; k < C; k++)
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] += from[k] * taps[k * LANES + lane];
    }
    for (int64_t m = first; m < first + LANES && m < M; m++) {
        float result = sums[m - first];
        EPILOGUE
    }
}
"""


def claim(anchor):
    if anchor.kind is not c.Convolution or not anchor.constant or anchor.groups != 1:
        return None
    filters, channels, rows, columns = anchor.weights
    shape = (-(-filters // LANES), rows, columns, channels, LANES)
    return c.Claim(packing=c.Packing(shape, "lanes"), wide_output=True)


def pack(weights):
    """[M, C, KH, KW] as [M / LANES, KH, KW, C, LANES], with zeros in the spare lanes."""
    padded = np.pad(weights, [(0, -len(weights) % LANES), (0, 0), (0, 0), (0, 0)])
    return padded.reshape(-1, LANES, *weights.shape[1:]).transpose(0, 3, 4, 2, 1)


def launch(task):
    window, epilogue = task.window, task.epilogue
    sizes = (*task.input.shape, *task.output.shape[1:], *window.kernel, task.output.strides[3])
    return c.Launch(
        kernel=epilogue,  # all that the code depends on
        buffers=(task.output.buffer, task.input.buffer, task.weights.buffer, *epilogue.buffers),
        arguments=(*sizes, *window.strides, *window.dilations, *window.before),
        in_place=epilogue.residuals,
        label="lanes",
    )


def convolution_source(epilogue):
    lines = [
        f"float extra{k} = ((float *)b[{3 + k}])[{EXTRAS[kind]}];"
        for k, kind in enumerate(epilogue.extras)
    ]
    lines += [*statements(epilogue.body, {}), f"output[pixel * pitch + m] = v{epilogue.result};"]
    return KERNEL.replace("LANES", str(LANES)).replace("EPILOGUE", "\n".join(lines))
