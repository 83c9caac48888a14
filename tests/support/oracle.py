"""Matrix products in float64, each with the most that a float32 kernel may differ from it."""

import numpy as np

from .devices import activation_bits

ROUNDING = 2.0**-24  # the most that one float32 operation is off by, relative to its result


def product(device, x, w, packed=False, bias=0.0, scale=1.0):
    """`scale * (x @ w + bias)`. In any order, a term meets at most K roundings, then the bias's and the scale's two."""
    if packed:
        (fraction, exponent), bits = np.frexp(x), activation_bits(device.name, w.dtype)
        x = np.ldexp(np.ldexp(fraction, bits).round(), exponent - bits)
    x, w = x.astype(float), w.astype(float)
    return scale * (x @ w + bias), (len(w) + 3) * ROUNDING * abs(scale) * (np.abs(x) @ np.abs(w) + np.abs(bias))


def swiglu(device, x, gate, up, packed=False, gate_bias=0.0, up_bias=0.0):
    """The exponential is allowed 4 roundings, and the sum, quotient and product one each."""
    (g, g_bound), (u, u_bound) = product(device, x, gate, packed, gate_bias), product(device, x, up, packed, up_bias)

    def silu(g):
        return g * np.exp(-np.logaddexp(0, -g))

    moved = np.maximum(*(np.abs(silu(g + step) - silu(g)) for step in (g_bound, -g_bound)))
    underflow = np.abs(g) * np.exp(-88)  # float32 holds no exponential larger than that of 88
    silu_bound = moved + underflow + 7 * ROUNDING * np.abs(silu(g))
    return silu(g) * u, silu_bound * (np.abs(u) + u_bound) + np.abs(silu(g)) * u_bound
