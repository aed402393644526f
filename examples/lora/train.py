"""A LoRA fine-tune of a Hugging Face causal model, from solo runs to payouts by the loss on held-out text.

python train.py [RUN] [MODEL]

It needs `transformers` and `peft`, and downloads the model. The members teach it the style of Python's
documentation, which ships with Python.
"""

import copy
import random
import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedworth

ROUNDS = 3
run, name = [*sys.argv[1:], *["run", "distilbert/distilgpt2"][len(sys.argv) - 1 :]]
torch.manual_seed(0)
random.seed(0)

tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
paragraphs = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
texts = random.sample(sorted(part for part in paragraphs if len(part) > 100), 120)


def tokens(texts):
    return tokenizer(texts, max_length=32, truncation=True, padding=True, return_tensors="pt")


data = {
    "large": texts[:48],
    "small": texts[48:64],
    "shuffled": [" ".join(random.sample(text.split(), len(text.split()))) for text in texts[64:80]],
}
sizes = {client: len(own) for client, own in data.items()}
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), LoraConfig(task_type="CAUSAL_LM", r=4))
initial = copy.deepcopy(get_peft_model_state_dict(model))  # only the adapters travel


def train(state, client):
    set_peft_model_state_dict(model, state)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.003)
    for start in range(0, sizes[client], 8):
        batch = tokens(data[client][start : start + 8])
        optimizer.zero_grad()
        model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
    return copy.deepcopy(get_peft_model_state_dict(model))


with fedworth.Recorder(run, initial) as recorder:
    for client in data:
        state = initial
        for _ in range(ROUNDS):
            state = train(state, client)
        recorder.add_solo(client, state, rounds=ROUNDS)

    state = initial
    for _ in range(ROUNDS):
        models = {client: train(state, client) for client in data}
        state = {key: sum(models[c][key] * sizes[c] for c in data) / sum(sizes.values()) for key in state}
        recorder.add_round(models, sizes, state)

# The text is its own labels, as it is for the model itself.
result = fedworth.value(run, model, tokens(texts[80:]), metric="log-loss")
print(result.progress)
for client, amount in fedworth.pay(result, "10000.00").amounts.items():
    print(f"{client}: alone {-result.alone[client]:.3f}, value {result.values[client]:.3f}, paid {amount}")
