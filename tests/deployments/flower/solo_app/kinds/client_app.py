"""Clients of both APIs. The older ones are under SecAgg+."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

from fedworth.integrations.flower import allow_solo, declare_name
from kinds import task


class Legacy(NumPyClient):
    def __init__(self, member):
        self.member = member

    def fit(self, parameters, config):
        return task.train_with_numpy(parameters, *task.rows(self.member)), 200, {}


app = ClientApp()
secure = ClientApp(
    lambda context: Legacy(context.node_config["partition-id"]).to_client(), [allow_solo(secaggplus_mod)]
)


@app.train()
def either(message, context):
    return declare_name(message, context, train) if "arrays" in message.content else secure(message, context)


def train(message, context):
    fit = getattr(task, f"train_with_{message.content['config']['library']}")
    arrays = fit(
        message.content["arrays"].to_numpy_ndarrays(), *task.rows(context.node_config["partition-id"])
    )
    content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 200})}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate(mods=[declare_name])
def evaluate(message, context):
    score = task.accuracy(message.content["arrays"].to_numpy_ndarrays(), context.node_config["partition-id"])
    metrics = MetricRecord({"num-examples": 200, "accuracy": score})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
