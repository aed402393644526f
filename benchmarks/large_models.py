"""A ResNet-18 run larger than the memory it is valued in, and a LoRA fine-tune of DistilBERT.

Needs transformers and peft, and 10 GB of disk.
"""

import copy
import itertools
import random
import tempfile
from pathlib import Path

import torch
from common import arguments, in_fresh_process
from models import resnet18
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedworth
from fedworth.simulation import Data, Training, federate, load_data

DISTILBERT = "distilbert/distilbert-base-uncased"
WORDS = [
    "dull awful boring poor clumsy tedious weak dreadful",
    "great superb moving lovely clever fine gripping wonderful",
]


def value_resnet(path, device):
    result = fedworth.value(path, resnet18(), budget=60, device=device)
    return result.progress, result.evaluations, result.values


def resnet(source, folder, device):
    data = load_data(source)
    data = Data(data.train, tuple(part[:300] for part in data.test))
    training = Training(rounds=20, epochs=1, batch=32, rate=0.02)
    run = federate(data, "heavy-noise", 10, resnet18, training, rows=1600, device=device).record(
        folder / "resnet", solo=False
    )
    (progress, evaluations, values), peak = in_fresh_process(value_resnet, run.path, device)
    print(
        f"ResNet-18, 10 clients, 20 rounds, {run.size / 1e9:.1f} GB: {evaluations} coalitions in {peak:.2f} GB; {progress}"
    )
    print(
        "  values, from the cleanest labels to the noisiest:",
        *(f"{value:.3f}" for value in values.values()),
        flush=True,
    )


def reviews(tokenizer, count, seed, flipped=False):
    """Sentences made from a template, so that no data set has to be downloaded."""
    rng = random.Random(seed)
    subjects = list(
        itertools.product(["the film", "this book", "the acting", "our meal"], ["was", "seemed", "is really"])
    )
    labels = [rng.randrange(2) for _ in range(count)]
    texts = [" ".join([*rng.choice(subjects), rng.choice(WORDS[label].split())]) for label in labels]
    return {
        **tokenizer(texts, padding=True, return_tensors="pt"),
        "labels": torch.tensor(labels) ^ int(flipped),
    }


def lora(source, folder, device):
    torch.manual_seed(0)
    tokenizer, base = (
        AutoTokenizer.from_pretrained(DISTILBERT),
        AutoModelForSequenceClassification.from_pretrained(DISTILBERT),
    )
    model = get_peft_model(
        base, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "v_lin"])
    ).train()
    trainable = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    state = copy.deepcopy(trainable)
    with fedworth.Recorder(folder / "lora", state) as recorder:
        for round_ in range(4):
            sent = {}
            for place, client in enumerate(["north", "south", "east", "flipped"]):
                model.load_state_dict(state, strict=False)
                optimizer = torch.optim.Adam(trainable.values(), 1e-3)
                for step in range(3):
                    optimizer.zero_grad()
                    model(
                        **reviews(tokenizer, 16, f"{round_} {place} {step}", client == "flipped")
                    ).loss.backward()
                    optimizer.step()
                sent[client] = copy.deepcopy(trainable)
            state = {key: sum(one[key].detach() for one in sent.values()) / len(sent) for key in state}
            recorder.add_round(sent, dict.fromkeys(sent, 1), state)
    result = fedworth.value(folder / "lora", model, reviews(tokenizer, 96, "test"), device=device)
    print(
        f"LoRA on DistilBERT, {sum(t.numel() for t in state.values()):,} numbers recorded: {result.progress}"
    )
    print(
        "  values:",
        ", ".join(f"{client} {value:.3f}" for client, value in result.values.items()),
        *result.notes,
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (resnet, lora)}
    chosen = arguments(__doc__, *parts)
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen.only:
            parts[name](chosen.data, Path(scratch), chosen.device)
