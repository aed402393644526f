import sys
from pathlib import Path

import nvflare.client as flare
import stateful
from nvflare.app_common.app_constant import AlgorithmConstants

flare.init()
member = stateful.Member(int(flare.get_site_name().removeprefix("site-")) - 1)
crashed = Path(__file__).with_name("crashed")
while flare.is_running():
    received = flare.receive()
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics=member.evaluate(received.params)))
        continue
    if "--crash-alone" in sys.argv and received.current_round == 2 and not crashed.exists():
        crashed.touch()
        raise MemoryError
    params, change = member.train(received.params, received.meta.get(AlgorithmConstants.SCAFFOLD_CTRL_GLOBAL))
    meta = {"NUM_STEPS_CURRENT_ROUND": len(member.labels)}
    if change:
        meta[AlgorithmConstants.SCAFFOLD_CTRL_DIFF] = change
    flare.send(flare.FLModel(params=params, meta=meta))
