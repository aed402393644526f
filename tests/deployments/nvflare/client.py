"""The example's clients, but the third has no model to send in the second round."""

import sys

import nvflare.client as flare
import task

flare.init()
member = int(flare.get_site_name().removeprefix("site-")) - 1
model = task.Perceptron()
while flare.is_running():
    received = flare.receive()
    if (member, received.current_round) == (2, 1) and "--drop" in sys.argv:
        flare.send(flare.FLModel(metrics={"absent": 1.0}))
        continue
    model.load_state_dict(received.params)
    rows = task.train(model, member)
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": rows}))
