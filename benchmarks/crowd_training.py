"""CoCoA+: rounds against θ beside equation 3, the local solver beside NumPy, the optimum beside scikit-learn.

Usage: python benchmarks/crowd_training.py MNIST_FOLDER
"""

import sys
import time

import numpy as np
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from fedworth import crowd
from fedworth.crowd.ascent import ascend
from fedworth.crowd.shards import Shard
from fedworth.simulation import load_data

THETAS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9)


def halves(source, rows):
    """Images as rows, labelled +1 for the digits 5 to 9."""
    images, digits = (part.numpy() for part in load_data(source).train)
    kept = np.random.default_rng(0).permutation(len(digits))[:rows]
    return images[kept].reshape(len(kept), -1), np.where(digits[kept] > 4, 1.0, -1.0)


def numpy_passes(inputs, labels, norms, hinge, scale, passes):
    """The same steps as the compiled solver, without its certificate."""
    model, duals, rng = np.zeros(inputs.shape[1]), np.zeros(len(labels)), np.random.default_rng(0)
    is_sparse = sparse.issparse(inputs)
    for _ in range(passes):
        for row in rng.permutation(len(labels)):
            if is_sparse:
                span = slice(inputs.indptr[row], inputs.indptr[row + 1])
                values, columns = inputs.data[span], inputs.indices[span]
            else:
                values, columns = inputs[row], slice(None)
            label, dual, output = labels[row], duals[row], values @ model[columns]
            if hinge:
                best = label * min(1, max(0, label * (dual + (label - output) / (scale * norms[row]))))
            else:
                best = dual + (label - output - dual) / (1 + scale * norms[row])
            if best != dual:
                duals[row] = best
                model[columns] += scale * (best - dual) * values


def local_solver(name, inputs, labels, passes=10):
    ratios = []
    for hinge in (False, True):
        shard, scale = Shard(name, (inputs, labels), hinge, False), 100 / len(labels)
        plain, compiled = [], []
        for _ in range(5):
            duals, model = np.zeros(len(labels)), np.zeros(inputs.shape[1])
            start = time.process_time()
            made = ascend(*shard.rows, labels, duals, model, hinge, shard.norms, scale, 0.0, passes, 0)[1]
            middle = time.process_time()
            numpy_passes(inputs, labels, shard.norms, hinge, scale, passes)
            compiled.append((middle - start) / made)
            plain.append((time.process_time() - middle) / passes)
        ratios.append(min(plain) / min(compiled))
    print(f"{name:44} {ratios[0]:6.0f}x {ratios[1]:6.0f}x")


def rounds_against_theta(inputs, labels, loss, penalty, epsilon=1e-4):
    devices = {k: (inputs[k::20], labels[k::20]) for k in range(20)}
    fits = [crowd.train(devices, loss, theta, penalty=penalty, tolerance=epsilon) for theta in THETAS]
    rounds = [len(fit.history) for fit in fits]
    constant = crowd.rounds_constant(rounds[0], THETAS[0], epsilon)
    print(f"{loss}, penalty {penalty:g}; equation 3's constant is {constant:.2f}, set at θ = {THETAS[0]}")
    print("  measured  ", *(f"{count:6}" for count in rounds))
    print("  equation 3", *(f"{bound:6.0f}" for bound in crowd.rounds_needed(THETAS, epsilon, constant)))


def against_central(inputs, labels, penalty=0.01):
    devices, rows = {k: (inputs[k::20], labels[k::20]) for k in range(20)}, len(labels)
    central = {
        "ridge": Ridge(penalty * rows, fit_intercept=False),
        "svm": LinearSVC(C=1 / (penalty * rows), loss="hinge", fit_intercept=False, tol=1e-8, max_iter=10**6),
    }
    for loss, solver in central.items():
        fit = crowd.train(devices, loss, 0.7, penalty=penalty, intercept=False)
        weights = solver.fit(inputs.astype(np.float64), labels).coef_.ravel()
        outputs = inputs @ weights
        losses = (outputs - labels) ** 2 / 2 if loss == "ridge" else np.maximum(0, 1 - labels * outputs)
        excess = fit.history[-1].objective / (losses.mean() + penalty * weights @ weights / 2) - 1
        print(f"{loss}: {excess:.1e} above scikit-learn's objective after {len(fit.history)} rounds")


def main(folder):
    images, labels = halves(folder, 10_000)
    small, small_labels = halves("digits", 1200)
    rng = np.random.default_rng(0)
    words = sparse.random(3000, 50_000, 0.001, "csr", random_state=rng)
    print(f"{'Local solver, times a NumPy loop':44} {'ridge':>7} {'svm':>7}")
    local_solver("digits, 1,200 x 64, dense", small.astype(np.float64), small_labels)
    local_solver("random, 3,000 x 50,000, 50 entries a row", words, rng.choice([-1.0, 1.0], 3000))
    local_solver(
        "MNIST, 3,000 x 784, sparse", sparse.csr_array(images[:3000].astype(np.float64)), labels[:3000]
    )
    local_solver("MNIST, 3,000 x 784, dense float32", images[:3000], labels[:3000])
    local_solver("MNIST, 3,000 x 784, dense float64", images[:3000].astype(np.float64), labels[:3000])

    centred = images - images.mean(0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    print("\nRounds to a gap of 1e-4: 20 devices, 10,000 centred MNIST rows of length 1")
    print("  θ         ", *(f"{theta:6}" for theta in THETAS))
    for loss, penalty in [("ridge", 0.1), ("ridge", 0.01), ("ridge", 0.001), ("svm", 0.01)]:
        rounds_against_theta(unit, labels, loss, penalty)
    print()
    against_central(unit, labels)


if __name__ == "__main__":
    main(sys.argv[1])
