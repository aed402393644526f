"""Builds its first model from the server's settings, as clients of SklearnFedAvgRecipe do."""

import numpy as np
import nvflare.client as flare
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

flare.init()
member = int(flare.get_site_name().removeprefix("site-")) - 1
inputs, labels = (part[member::4] for part in load_digits(return_X_y=True))
if member == 2:
    labels = np.random.default_rng(0).permutation(labels)
while flare.is_running():
    received = flare.receive()
    if received.current_round == 0:
        model = SGDClassifier(**received.params, random_state=0)
    else:
        model.coef_, model.intercept_ = received.params["coef"], received.params["intercept"]
    model.partial_fit(inputs / 16, labels, classes=range(10))
    params = {"coef": model.coef_, "intercept": model.intercept_}
    flare.send(flare.FLModel(params=params, meta={"NUM_STEPS_CURRENT_ROUND": len(labels)}))
