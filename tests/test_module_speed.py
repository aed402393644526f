"""Counting a module's operations, and the quicker ways to run it."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from fedworth.scoring.inputs import Batch, Inputs
from fedworth.scoring.module.group_norm import NarrowGroupNorm
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.tuning import tune

LENGTH, WIDTH = 5, 8
LAYER = LENGTH * (4 * WIDTH * WIDTH + 2 * LENGTH * WIDTH + 2 * WIDTH * 16)  # projections, attention, the rest


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def opened(module, *shape):
    return Network(module, module.state_dict(), "cpu"), Batch(
        Inputs((torch.randn(3, *shape),)), torch.zeros(3)
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("module", "multiplications"),
    [
        (nn.Linear(WIDTH, 3), LENGTH * WIDTH * 3),
        (nn.Conv1d(LENGTH, 10, 3, groups=5), 10 * (WIDTH - 2) * 3),
        (nn.ConvTranspose1d(LENGTH, 2, 3, stride=2), LENGTH * WIDTH * 2 * 3),
        (encoder_layer(), LAYER),
        (nn.TransformerEncoder(encoder_layer(), 2), 2 * LAYER),
        (SelfAttention(WIDTH, 2, batch_first=True), LENGTH * (4 * WIDTH * WIDTH + 2 * LENGTH * WIDTH)),
        (nn.LSTM(WIDTH, 6, batch_first=True), LENGTH * 4 * 6 * (WIDTH + 6)),
        (nn.GRU(WIDTH, 6, batch_first=True), LENGTH * 3 * 6 * (WIDTH + 6)),
    ],
)
def test_the_cost_is_two_operations_for_each_multiplication(module, multiplications, mode):
    with mode():
        network, batch = opened(module, LENGTH, WIDTH)
        assert network.cost(batch) == 2 * multiplications


def test_counting_imports_none_of_the_compiler():
    program = (
        "import sys, torch\n"
        "from fedworth.scoring.module.cost import operations\n"
        "assert operations(lambda: torch.ones(2, 3) @ torch.ones(3, 4)) == 48\n"
        "assert not {'torch._dynamo', 'torch.utils.flop_counter'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(3, 6, 5, 4), (1, 6, 1, 1), (2, 6, 40, 40), (3, 6, 7)])
def test_the_narrow_group_norm_is_pytorchs(shape, affine):
    torch.manual_seed(0)
    plain, narrow = (kind(2, 6, eps=0.1, affine=affine) for kind in (nn.GroupNorm, NarrowGroupNorm))
    narrow.load_state_dict(state := {key: torch.randn(6) for key in plain.state_dict()})
    plain.load_state_dict(state)
    images = 3 + torch.randn(shape)
    channels_last = images.movedim(1, -1).contiguous().movedim(-1, 1)
    torch.testing.assert_close(narrow(channels_last), plain(images), rtol=0, atol=1e-4)


def test_only_narrow_groups_are_tuned_and_the_users_module_is_left_alone():
    module = nn.Sequential(nn.Conv2d(1, 16, 3), nn.GroupNorm(4, 16), nn.GroupNorm(2, 16))
    network, batch = opened(module, 1, 6, 6)
    tune(network, batch)
    assert list(map(type, network.module[1:])) == [NarrowGroupNorm, nn.GroupNorm]
    assert type(module[1]) is nn.GroupNorm
