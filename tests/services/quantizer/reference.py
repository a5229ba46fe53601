"""Quantizing in plain torch. Every kernel must give these very bytes."""

import torch

from tiltyard_quantizer.backends import scales as rules
from tiltyard_quantizer.planning.profiles import MIN_SCALE

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def to_fp8(scaled):
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn)


def scales_of(groups, scheme, dtype):
    def over(above, below):
        # Tensors on both sides: on a GPU, torch divides by a number through its reciprocal.
        return torch.div(*(torch.as_tensor(x, device=groups.device) for x in (above, below)))

    def stored(scales):
        return scales.clamp(min=MIN_SCALE[NAMES[dtype]]).to(dtype)

    absmax, rule = groups.abs().amax(-1, keepdim=True), rules.scale_rule(scheme)
    if rule == "absmax":
        return stored(over(absmax, [scheme.qmax]))
    if rule == "signed":
        positive = groups.amax(-1, keepdim=True) > -groups.amin(-1, keepdim=True)
        return torch.where(positive, -stored(absmax / 8), stored(absmax / 8))
    padded = torch.nn.functional.pad(groups.abs(), (0, -groups.shape[-1] % rules.PEAKS))
    peaks = padded.view(len(groups), -1, rules.PEAKS).amax(1, keepdim=True)
    tops = [[448.0], [416.0], [384.0], [352.0], [320.0], [288.0], [256.0], [240.0]]
    candidates = stored(over(absmax, tops))
    scaled = peaks * candidates.float().reciprocal()
    errors = (scaled - to_fp8(scaled).float()).abs() * over([rules.ERROR_UNITS], tops)
    losses = errors.clamp(max=rules.MAX_ERROR).int().square().sum(-1, keepdim=True)
    return candidates.gather(1, losses.argmin(1, keepdim=True))


def quantize(weight, scheme):
    """The stored values, the scales, and the relative error."""
    rows, columns = weight.shape
    groups = weight.float().view(rows, -1, scheme.group_size or columns)
    scales = scales_of(groups, scheme, weight.dtype)
    scaled = groups * scales.float().reciprocal()
    if scheme.weight_type == "fp8":
        values = to_fp8(scaled)
    else:
        top = 2 ** (scheme.bits - 1)
        values = scaled.round().clamp(-top, top - 1).to(torch.int8)
    # Both are in units of the largest scale, so that no square overflows.
    weights = scales.float() / scales.abs().max().float()
    miss, norm = ((scaled - values.float()) * weights).norm(), (scaled * weights).norm()
    values = values.view(rows, columns)
    if scheme.weight_type == "int4":
        nibbles = (values + 8).to(torch.uint8)
        values = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    return values, scales.squeeze(-1), (miss / norm).nan_to_num()


def dequantize(values, scales):
    if values.dtype == torch.int32:
        values = (values.unsqueeze(-1) >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    groups = values.float().view(*scales.shape, -1)
    return (groups * scales.float().unsqueeze(-1)).flatten(1)


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().tobytes()
