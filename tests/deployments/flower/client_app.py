"""The example's clients, who also answer a strategy from flwr.server.strategy."""

import torch
from digits_app import task
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from fedworth.integrations.flower import declare_name


def trained(arrays, context):
    model, member = task.make_model(), context.node_config["partition-id"]
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    return model.state_dict(), task.train(model, member), member


class Legacy(NumPyClient):
    def __init__(self, context):
        self.given = context

    def fit(self, parameters, config):
        state, rows, _ = trained(parameters, self.given)
        return [tensor.numpy() for tensor in state.values()], rows, {}


app = ClientApp(mods=[declare_name])


@app.train()
def train(message, context):
    if "arrays" not in message.content:
        return ClientApp(lambda context: Legacy(context).to_client())(message, context)
    state, rows, member = trained(message.content["arrays"].to_numpy_ndarrays(), context)
    metrics = MetricRecord({"num-examples": rows, "member": member})
    return Message(RecordDict({"arrays": ArrayRecord(state), "metrics": metrics}), reply_to=message)
