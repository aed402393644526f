"""Pricing a large market, beside SciPy's Lambert W and a grid of 200 rates.

Usage: python benchmarks/crowd_pricing.py [DEVICES]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import lambertw

from fedworth import crowd


def timed(function):
    """The result, and the CPU seconds of this process and its children."""
    start = sum(os.times()[:4])
    return function(), sum(os.times()[:4]) - start


def lambert_replies(market, rate):
    g = (rate + market.communication) / market.computation - 1
    return np.where(g > 1, -1 / lambertw(-np.exp(-np.maximum(g, 1.001)), -1).real, 1)


def grid_search(market, server, wanted):
    """The best of 200 rates. It already uses the quick best replies."""
    entries, utilities = np.sort(market.entry_rates), []
    for rate in np.linspace(entries[wanted - 1], 2 * entries[-1], 200):
        thetas = market.replies(rate)[market.entry_rates <= rate]
        utilities.append(server.gain(thetas.max()) - rate * (1 - thetas).sum())
    return max(utilities)


def main(count):
    rng = np.random.default_rng(0)
    ranges = {"time": (0.1, 1), "cost": (1, 5), "weight": (0.1, 0.5)}
    table = pd.DataFrame({name: rng.uniform(*ends, count).round(4) for name, ends in ranges.items()})
    market, server, wanted = crowd.Market(**table), crowd.Server(beta=1000 * count), count // 10

    ours = timed(lambda: [market.replies(rate) for rate in range(5, 15)])[1] / 10
    theirs = timed(lambda: [lambert_replies(market, rate) for rate in range(5, 15)])[1] / 10
    print(f"Best replies: {ours:.3f} s, {theirs / max(ours, 0.001):.0f}x Lambert W")
    plan, ours = timed(lambda: crowd.plan(market, min_devices=wanted, server=server))
    found, theirs = timed(lambda: grid_search(market, server, wanted))
    print(f"Best rate: {ours:.2f} s, {theirs / max(ours, 0.01):.1f}x the grid")
    print(f"Its utility is higher by {plan.utility - found:,.2f}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "devices.csv")
        table.to_csv(path, index_label="device")
        command = [sys.executable, "-m", "fedworth", "crowd", "plan", path, "--worth", "theta"]
        command += ["--beta", str(server.beta), "--min-devices", str(wanted)]
        for name, more in {"plan": [], "plan --out": ["--out", Path(folder, "plan.csv")]}.items():
            _, seconds = timed(
                lambda more=more: subprocess.run(command + more, check=True, capture_output=True)
            )
            print(f"fedworth crowd {name}: {seconds:.1f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
