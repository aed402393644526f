"""Training that keeps what real scripts keep between rounds: momentum, a generator, Scaffold's variates."""

import copy

import task
import torch
from nvflare.app_opt.pt.scaffold import PTScaffoldHelper

RATE = 0.1
GENERATORS = [torch.Generator().manual_seed(member) for member in range(3)]  # seeded on import


class Member:
    def __init__(self, member):
        self.member, self.model, self.scaffold = member, task.Perceptron(), PTScaffoldHelper()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=RATE, momentum=0.3)
        self.scaffold.init(self.model)
        self.inputs, self.labels = task._digits(task.ROWS[member])
        if member == 2:
            self.labels = torch.randint(10, self.labels.shape, generator=GENERATORS[member])

    def train(self, params, variates=None):
        """The new model, and the change in this member's variates."""
        self.model.load_state_dict(params)
        start = copy.deepcopy(self.model)
        if variates:
            self.scaffold.load_global_controls(variates)
        controls = self.scaffold.get_params()
        for _ in range(5):
            for rows in torch.randperm(len(self.labels), generator=GENERATORS[self.member]).split(32):
                self.optimizer.zero_grad()
                torch.nn.functional.cross_entropy(self.model(self.inputs[rows]), self.labels[rows]).backward()
                self.optimizer.step()
                self.scaffold.model_update(self.model, RATE, *controls)
        if variates:
            self.scaffold.terms_update(self.model, RATE, *controls, start)
        return copy.deepcopy(self.model.state_dict()), variates and self.scaffold.get_delta_controls()

    def evaluate(self, params):
        self.model.load_state_dict(params)
        inputs, labels = (part[self.member :: 3] for part in task.test_set())
        accuracy = (self.model(inputs).argmax(1) == labels).double().mean().item()
        return {"accuracy": accuracy, "num_examples": len(labels)}
