"""The named causes of error that a profile can state. Each key belongs to one, or to `DESIGN`."""

from collections.abc import Collection
from typing import NamedTuple

from analogsim.chips.simulator.circuit import specification
from device_profiles import Profile


class Source(NamedTuple):
    name: str
    keys: tuple[str, ...]
    is_random: bool = False
    """Whether it differs from write to write or read to read, on one chip."""
    in_cells: bool = False
    """Whether it is already in the weights that are read back from cells."""


def _converter(section: str) -> tuple[str, ...]:
    return tuple(f"{section}.{key}" for key in ("bits", "coding", "rounding"))


WEIGHT_ROUNDING = Source("weight rounding", _converter("weights"), in_cells=True)
INPUT_ROUNDING = Source("input rounding", _converter("dac"))
OUTPUT_ROUNDING = Source("output rounding", (*_converter("adc"), "fixed_point.output_shift"))
WEIGHT_CLIPPING = Source("weight clipping", ("neurons.gain",), in_cells=True)
INPUT_CLIPPING = Source("input clipping", ())
ADC_CLIPPING = Source("ADC clipping", ("adc.full_scale",))
OVERFLOW = Source("overflow", ("fixed_point.accumulator_bits", "fixed_point.overflow"))
CONVERSIONS = (
    WEIGHT_ROUNDING,
    INPUT_ROUNDING,
    OUTPUT_ROUNDING,
    WEIGHT_CLIPPING,
    INPUT_CLIPPING,
    ADC_CLIPPING,
    OVERFLOW,
)
"""Their keys also tell the host how to scale, so `variants.py` turns them off and keeps those."""

DRIFT = Source("drift", ("ageing.drift", "ageing.drift_spread"), is_random=True)
RELAXATION = Source("relaxation", ("ageing.relaxation",), is_random=True)
LEAK = Source("leak", ("ageing.leak_s", "ageing.refresh_s"))
EFFECTS = (
    Source("write noise", ("noise.write",), is_random=True, in_cells=True),
    Source("write shift", ("cells.write_shift",), in_cells=True),
    Source("read noise", ("noise.read",), is_random=True),
    Source("output noise", ("noise.output",), is_random=True),
    Source("1/f noise", ("ageing.flicker", "ageing.read_s"), is_random=True),
    Source("mismatch", ("noise.mismatch",), in_cells=True),
    Source(
        "transistor mismatch",
        ("transistors.pelgrom_mv_um", "transistors.area_um2", "transistors.overdrive_v"),
        in_cells=True,
    ),
    Source("cells stuck off", ("faults.stuck_off",), in_cells=True),
    Source("cells stuck on", ("faults.stuck_on",), in_cells=True),
    Source(
        "neuron gain", ("neurons.gain_error", "neurons.gain_mismatch", "neurons.height_mismatch")
    ),
    Source("neuron offset", ("neurons.offset", "neurons.offset_mismatch")),
    Source("weight compression", ("multiplier.weight_compression",), in_cells=True),
    Source("input compression", ("multiplier.input_compression",)),
    Source("DAC nonlinearity", ("dac.nonlinearity",)),
    Source("ADC nonlinearity", ("adc.nonlinearity",)),
    Source("cell nonlinearity", ("cells.nonlinearity",)),
    Source("wire resistance", ("wires.segment_ohms", "wires.cell_ohms")),
    DRIFT,
    RELAXATION,
    LEAK,
    Source(
        "temperature",
        ("temperature.kelvin", "temperature.coefficient_per_k", "temperature.activation_ev"),
        in_cells=True,
    ),
)
"""Each is off when its keys are left out."""

DESIGN = (
    "array.",
    "cells.mapping",
    "cells.on_off_ratio",
    "cells.slices",
    "cells.verify_",
    "dac.serial",
    "neurons.curve",
    "neurons.chained",
    "ageing.start_s",
    "ageing.longest_s",
    "pulse.",
    "costs.",
)
"""How the keys begin that cause no error of their own. They stay in every variant."""


def sources_of(profile: Profile, *, aged: bool, calibrated: bool = False) -> list[Source]:
    """Those that can act on a product, `aged` or straight after the write."""
    spec, digital = specification(profile), profile.fixed_point is not None
    rounded = {
        WEIGHT_ROUNDING: profile.weights,
        INPUT_ROUNDING: profile.dac,
        OUTPUT_ROUNDING: profile.adc,
    }
    acts = {source: converter.bits for source, converter in rounded.items()} | {
        WEIGHT_CLIPPING: spec.neuron,  # ranges follow the values on any other chip
        INPUT_CLIPPING: spec.neuron or calibrated,
        ADC_CLIPPING: not digital and (spec.output_limit or spec.outputs),
        OVERFLOW: digital and spec.output_limit,
    }
    idle = () if aged else (DRIFT, RELAXATION, *(() if profile.ageing.refresh_s else (LEAK,)))
    return [source for source in CONVERSIONS if acts[source]] + [
        source
        for source in EFFECTS
        if source not in idle and any(_is_given(profile, key) for key in source.keys)
    ]


def varies(profile: Profile, sources: Collection[Source]) -> bool:
    """Whether two trials on one chip can differ, with these sources on."""
    dithered = {
        f"{section}.rounding"
        for section in ("weights", "dac", "adc")
        if getattr(profile, section).rounding == "stochastic"
    }
    return any(source.is_random or dithered.intersection(source.keys) for source in sources)


def without(profile: Profile, sources: Collection[Source]) -> Profile:
    """Less those of `EFFECTS`. It is not checked: the schema refuses keys that are left idle."""
    for key in (key for source in sources if source in EFFECTS for key in source.keys):
        name, _, field = key.partition(".")
        profile = changed(
            profile, name, **{field: type(getattr(profile, name)).model_fields[field].default}
        )
    return profile


def changed(profile: Profile, section: str, **keys: object) -> Profile:
    return profile.model_copy(update={section: getattr(profile, section).model_copy(update=keys)})


def _is_given(profile: Profile, key: str) -> bool:
    section, _, field = key.partition(".")
    return bool(getattr(profile, section).given(field))
