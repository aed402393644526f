import errno
import hashlib

import pytest
import torch
from safetensors.torch import load_file

from fedworth import FedworthError
from fedworth.run.states import is_finite
from fedworth.run.tensor_files import DTYPES, TensorFile, write_tensors


def test_the_safetensors_library_reads_back_every_type_and_layout(tmp_path):
    grid = torch.arange(15).reshape(3, 5)
    views = {"whole": ..., "scalar": (1, 2), "empty": slice(0), "column": (slice(None), 1), "again": ...}
    tensors = {
        f'{dtype} "é" {name}': grid.to(dtype)[view]
        for dtype in DTYPES.values()
        for name, view in views.items()
    }
    tensors |= {"transposed": grid.T, "expanded": torch.ones(1).expand(4, 2), "tied": grid}
    digest = write_tensors(tmp_path / "file", tensors, {"é": [1]})
    assert digest == hashlib.sha256((tmp_path / "file").read_bytes()).hexdigest()
    assert TensorFile(tmp_path / "file").header == {"é": [1]}
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


def test_a_failure_of_the_disk_keeps_its_number(tmp_path):
    with pytest.raises(FedworthError, match="Cannot write") as refusal:
        write_tensors(tmp_path / "no folder" / "file", {"w": torch.ones(2)})
    assert refusal.value.__cause__.errno == errno.ENOENT


def test_another_type_is_refused(tmp_path):
    with pytest.raises(FedworthError, match=r"'w': its type torch\.complex64"):
        write_tensors(tmp_path / "file", {"w": torch.ones(2, dtype=torch.complex64)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_numbers_whose_sum_overflows_are_still_finite(dtype):
    largest = torch.full([100], torch.finfo(dtype).max, dtype=dtype)
    assert is_finite(largest)
    assert not is_finite(torch.cat([largest * 2, -largest * 2]))
