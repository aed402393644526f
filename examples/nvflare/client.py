import nvflare.client as flare
import task

flare.init()
member = int(flare.get_site_name().removeprefix("site-")) - 1
model = task.Perceptron()
while flare.is_running():
    model.load_state_dict(flare.receive().params)
    rows = task.train(model, member)
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": rows}))
