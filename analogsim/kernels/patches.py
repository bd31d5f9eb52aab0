"""Copy a convolution's windows out of its input, as the vectors that a chip takes."""

import numpy as np

from analogsim.kernels.jit import Values, kernel


@kernel
def gather(source: Values, samples: Values, places: Values, taps: Values, out: Values) -> None:
    """`out[s, p, t] = source[samples[s] + places[p] + taps[t]]`, for a flat `source`."""
    for sample in range(samples.size):
        for place in range(places.size):
            start, window = samples[sample] + places[place], out[sample, place]
            for tap in range(taps.size):
                window[tap] = source[np.uintp(start + taps[tap])]
