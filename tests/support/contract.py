"""The numeric contract of docs/numerics.md in plain numpy, sharing no code with the kernels."""

import numpy as np

f32 = np.float32


def fmaf(a, b, c):
    """The product is exact in float64. Rounding the sum to odd there makes one rounding of two."""
    product, c = np.float64(a) * np.float64(b), np.float64(c)
    total = product + c
    kept = total - product
    error = (product - (total - kept)) + (c - kept)
    even = total.view(np.int64) & 1 == 0
    odd = np.nextafter(total, np.where(error > 0, np.inf, -np.inf))
    return np.where(even & (error != 0), odd, total).astype(f32)


def blocks(x):
    return np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)


def quantize_rows(x):
    """Codes [rows, blocks, 32] and scales [rows, blocks]."""
    x = blocks(x)
    peak = np.abs(x).max(axis=2, keepdims=True)
    alive = peak >= f32(2.0**-100)
    codes = np.rint(x * (f32(127) / np.where(alive, peak, f32(1)))) * alive
    return codes.astype(np.int64), (peak / f32(127) * alive)[..., 0]


def product(x, levels, scales, mins=None):
    """`levels` are the weights' whole numbers [rows, cols].

    `scales` and `mins` are [rows, parts], where a part is a block or half of one.
    """
    codes, input_scales = quantize_rows(x)
    parts = scales.shape[1]
    input_scales = np.repeat(input_scales, parts // codes.shape[1], axis=1)
    codes = codes.reshape(len(x), parts, -1)
    levels = blocks(levels.astype(np.int64)).reshape(len(levels), parts, -1)
    dots, sums = np.einsum("ibc,obc->iob", codes, levels), codes.sum(axis=2).astype(f32)
    out = np.zeros(dots.shape[:2], f32)
    for b in range(parts):
        scale, input_scale = scales[None, :, b].astype(f32), input_scales[:, None, b]
        if mins is None:
            out = fmaf(dots[:, :, b], scale * input_scale, out)
        else:
            term = fmaf(dots[:, :, b], scale, mins[None, :, b] * sums[:, None, b])
            out = fmaf(term, input_scale, out)
    return out


def exact_product(x, weights):
    out = np.zeros((len(x), len(weights)), f32)
    for c in range(x.shape[1]):
        out = fmaf(x[:, None, c], weights[None, :, c], out)
    return out
