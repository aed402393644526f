"""GroupNorm for few channels that lie innermost, where PyTorch's CPU kernel is several times slower."""

import torch
from torch import Tensor, nn

# That kernel takes a small image one group at a time, and so few channels do not fill a vector register.
_MOST_IN_A_GROUP, _MOST_PIXELS = 4, 1023


class NarrowGroupNorm(nn.GroupNorm):
    """Works on whole lines of pixels."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return type(layer) is nn.GroupNorm and layer.num_channels <= _MOST_IN_A_GROUP * layer.num_groups

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or input.stride(1) != 1 or input.shape[2:].numel() > _MOST_PIXELS:
            return super().forward(input)
        rows, channels, height, width = input.shape

        def group_means(lines: Tensor) -> Tensor:
            """[rows, 1, channels]"""
            sums = lines.sum(1).view(rows, width, channels).sum(1).view(rows, self.num_groups, -1)
            means = sums.mean(2, keepdim=True) / (height * width)
            return means.expand_as(sums).reshape(rows, 1, channels)

        lines = input.permute(0, 2, 3, 1).reshape(rows, height, width * channels)
        centred = lines - group_means(lines).repeat(1, 1, width)
        scale = (group_means(centred * centred) + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = input.new_zeros(channels) if self.bias is None else self.bias
        normalised = torch.addcmul(shift.repeat(width), centred, scale.repeat(1, 1, width))
        return normalised.view(rows, height, width, channels).permute(0, 3, 1, 2)
