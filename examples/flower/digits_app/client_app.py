from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app import task
from fedworth.integrations.flower import declare_name

# Not needed if the nodes are registered under their names.
app = ClientApp(mods=[declare_name])


@app.train()
def train(message: Message, context: Context) -> Message:
    model = task.make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    rows = task.train(model, int(context.node_config["partition-id"]))
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": rows})}
    return Message(RecordDict(content), reply_to=message)
