"""State dicts under the names that wrappers and savers give them."""

import pytest
import torch
from torch import nn

from fedworth import FedworthError, Recorder, Run
from fedworth.run.states import match_keys

PLAIN = ["body.0.weight", "body.0.bias", "head.weight", "head.bias"]


def matched(keys, known):
    return list(match_keys(keys, known, "The run", "the model").values())


@pytest.mark.parametrize("theirs", ["", "module.", "_module.", "net.", "wrapper.inner."])
@pytest.mark.parametrize("ours", ["", "model.", "module._orig_mod.", "_module.", "model._module.", "0."])
def test_any_common_prefix_on_either_side(ours, theirs):
    known = [theirs + key for key in PLAIN]
    assert matched([ours + key for key in PLAIN], known) == known
    assert matched([ours + key for key in PLAIN[2:]], known) == known[2:]


def test_a_prefix_that_is_also_a_layers_name():
    known = ["model.weight", "model.model.weight"]
    assert matched(["model." + key for key in known], known) == known


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        ("q.lora_A.weight", "q.lora_A.default.weight"),
        ("q.lora_B.bias", "q.lora_B.spring.bias"),
        ("q.lora_embedding_A", "q.lora_embedding_A.spring"),
        ("q.lora_magnitude_vector", "q.lora_magnitude_vector.default.weight"),
        ("q.ia3_l", "q.ia3_l.default"),
        ("q.weight", "q.modules_to_save.spring.weight"),
        ("prompt_embeddings", "prompt_encoder.default.embedding.weight"),
        ("q.weight_g", "q.parametrizations.weight.original0"),
        ("q.LayerNorm.gamma", "q.LayerNorm.weight"),
        ("q.fc.weight", "q._fsdp_wrapped_module.fc.weight"),
    ],
)
def test_names_as_they_are_saved(saved, own):
    known = ["q.base_layer.weight", "q.original_module.weight", own]
    assert matched([saved], known) == matched([f"base_model.model.{saved}"], known) == [own]
    assert matched([own], [saved]) == [saved]


def test_a_bias_that_peft_saves_twice():
    own = ["head.original_module.bias", "head.modules_to_save.default.bias"]
    assert matched([own[0], "head.modules_to_save.bias", "head.bias"], own) == [own[0], own[1], own[1]]


@pytest.mark.parametrize(
    ("keys", "known", "message"),
    [
        (["fc.weight"], ["student.fc.weight", "teacher.fc.weight"], "may be 'student.fc.weight' or 'teacher"),
        (["q.lora_A.weight"], ["q.lora_A.one.weight", "q.lora_A.two.weight"], "may be"),
        (["fc2.weight"], ["fc1.weight", "fc1.bias"], "'fc2.weight', which the model lacks"),
        (["teacher.fc.weight"], ["student.fc.weight", "scale"], "lacks"),
        (["head.bias", "module.head.bias"], PLAIN, "the same key twice"),
        ([*(f"model.{key}" for key in PLAIN), "loss.weight"], PLAIN, "'loss.weight'.*prefix 'model.'"),
    ],
)
def test_a_doubtful_match_is_refused(keys, known, message):
    with pytest.raises(FedworthError, match=message):
        matched(keys, known)


def test_entries_that_are_not_tensors_are_left_out_unless_a_tensor_belongs_there(tmp_path):
    class Tagged(nn.Linear):
        def get_extra_state(self):
            return {"classes": ["cat", "dog"], "seen": torch.ones(1)}

    state = nn.Sequential(Tagged(2, 2)).state_dict() | {"version": "1.0", "dtype": torch.float32, "no": None}
    with Recorder(tmp_path, state) as recorder:
        recorder.add_round({"a": state}, {"a": 1}, state)
        with pytest.raises(FedworthError, match=r"'module\.0\.bias', but a NoneType"):
            recorder.add_round({"a": {"0.weight": state["0.weight"], "module.0.bias": None}}, {"a": 1}, state)
    assert set(Run(tmp_path).shapes) == {"0.weight", "0.bias"}
    with pytest.raises(FedworthError, match="no tensor of numbers at 'model'"):
        Recorder(tmp_path / "nested", {"model": state, "epoch": 3})
