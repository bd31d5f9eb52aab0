"""How a user's numbers are fitted to a chip's full scale, unless the user fixes the ranges.

- Each output's weights are scaled by the largest of them, and each input vector by its own largest
  value, so a result never depends on the rest of its batch.
- A vector whose sums look likely to pass the ADC's limit is attenuated beforehand. One that clips
  all the same is halved and run again.
- Hardware that has no negative codes gets each sign separately, and the host subtracts.
"""

import math

from analogsim.chips.backend import ChipSpec
from analogsim.kernels.converters import InputRanging
from firmware_bridge.device import CodeFormat, Coding, Feature

_GUARD_SIGMAS = 5
_MOST_ATTENUATION = 4096


def is_unsigned(form: CodeFormat | None) -> bool:
    return form is not None and form.coding is Coding.UNSIGNED


def splits_weights(spec: ChipSpec) -> bool:
    return is_unsigned(spec.weights) or is_unsigned(spec.outputs)


def cells_per_weight(spec: ChipSpec) -> int:
    """With default ranges. A neuron's are fixed, so its weights are never split by sign."""
    return 2 if splits_weights(spec) and not spec.neuron else 1


def splits_inputs(spec: ChipSpec) -> bool:
    return is_unsigned(spec.inputs) or is_unsigned(spec.outputs)


def probe_density(spec: ChipSpec, inputs: int, column_rms: float) -> float:
    """The share of inputs that can be driven with random signs, and give sums that do not clip."""
    if spec.output_limit is None:
        return 1.0
    rows = min(inputs, spec.tile_inputs or inputs)
    room = spec.output_limit * automatic(spec, inputs, rows, column_rms, 0).max_attenuation
    rms = 1.0 if spec.slices > 1 else column_rms  # a small weight's low digits are not small
    return min(1.0, max(1.0, (room / (_GUARD_SIGMAS * rms or 1)) ** 2) / rows)


def automatic(
    spec: ChipSpec, inputs: int, tile_inputs: int, column_rms: float, column_mean: float
) -> InputRanging:
    """For weights with this largest RMS and largest mean of a column, as shares of full scale."""
    # A bit of an input is as large however small the input is.
    if spec.output_limit is None or Feature.SERIAL_INPUTS in spec.features:
        return InputRanging(0.0)
    rows = min(inputs, tile_inputs)
    if is_unsigned(spec.outputs):
        # Noise alone clips such an ADC at zero, so a clip is no sign of too large a sum. Use the
        # Cauchy-Schwarz bound, which no sum can pass, and never run a vector again.
        norm_guard, sum_guard = min(math.sqrt(rows), column_rms * math.sqrt(inputs)), 0.0
    else:
        sigmas, share = min(_GUARD_SIGMAS, math.sqrt(rows)), rows / inputs
        norm_guard, sum_guard = sigmas * column_rms * math.sqrt(share), column_mean * share
    # The largest input keeps at least two DAC steps: past that, clipping does less harm.
    most = _MOST_ATTENUATION if spec.inputs is None else spec.inputs.high / 2
    limit = spec.output_limit
    return InputRanging(
        0.0, norm_guard / limit, sum_guard / limit, float(min(max(1, most), _MOST_ATTENUATION))
    )
