"""Training loops and clustering, written in plain numpy with no thought for the compiler."""

from dataclasses import dataclass

import numpy as np


def relu(x):
    return np.maximum(x, 0)


def train_mlp(x, labels, hidden=16, epochs=15, lr=1e-2, seed=0):
    """A two-layer classifier trained with Adam."""
    rng = np.random.default_rng(seed)
    n, d = x.shape
    classes = int(labels.max()) + 1
    params = {
        "w1": rng.normal(0, np.sqrt(2 / d), size=(d, hidden)),
        "b1": np.zeros(hidden),
        "w2": rng.normal(0, np.sqrt(2 / hidden), size=(hidden, classes)),
        "b2": np.zeros(classes),
    }
    m = {k: np.zeros_like(v) for k, v in params.items()}
    v = {k: np.zeros_like(p) for k, p in params.items()}
    onehot = np.eye(classes)[labels]
    history = []
    for t in range(1, epochs + 1):
        h = relu(x @ params["w1"] + params["b1"])
        logits = h @ params["w2"] + params["b2"]
        logits -= logits.max(axis=1, keepdims=True)
        probs = np.exp(logits)
        probs /= probs.sum(axis=1, keepdims=True)
        history.append(float(-np.log(probs[np.arange(n), labels] + 1e-12).mean()))
        dlogits = (probs - onehot) / n
        dh = dlogits @ params["w2"].T
        dh[h <= 0] = 0
        grads = dict(w1=x.T @ dh, b1=dh.sum(0), w2=h.T @ dlogits, b2=dlogits.sum(0))
        for name, g in grads.items():
            m[name] = 0.9 * m[name] + 0.1 * g
            v[name] = 0.999 * v[name] + 0.001 * g**2
            m_hat = m[name] / (1 - 0.9**t)
            v_hat = v[name] / (1 - 0.999**t)
            params[name] -= lr * m_hat / (np.sqrt(v_hat) + 1e-8)
        if t % 5 == 0:
            print(f"epoch {t:3d}  loss {history[-1]:.4f}")
    return params, history


class LogisticRegression:
    def __init__(self, lr=0.1, l2=1e-3, batch_size=16):
        self.lr = lr
        self.l2 = l2
        self.batch_size = batch_size
        self.w = None
        self.b = 0.0

    @staticmethod
    def _sigmoid(z):
        return 1.0 / (1.0 + np.exp(-np.clip(z, -30, 30)))

    def _batches(self, x, y, rng):
        order = rng.permutation(len(x))
        for start in range(0, len(x), self.batch_size):
            idx = order[start : start + self.batch_size]
            yield x[idx], y[idx]

    def fit(self, x, y, epochs=5):
        rng = np.random.default_rng(1)
        if self.w is None:
            self.w = np.zeros(x.shape[1])
        for _ in range(epochs):
            for xb, yb in self._batches(x, y, rng):
                err = self.predict_proba(xb) - yb
                self.w -= self.lr * (xb.T @ err / len(xb) + self.l2 * self.w)
                self.b -= self.lr * err.mean()
        return self

    def predict_proba(self, x):
        return self._sigmoid(x @ self.w + self.b)


def cross_validate(x, y, folds=3, **options):
    """K-fold accuracy of a logistic regression."""
    parts = np.array_split(np.arange(len(x)), folds)
    scores = []
    for held_out in parts:
        train = np.setdiff1d(np.arange(len(x)), held_out)
        model = LogisticRegression(**options).fit(x[train], y[train])
        scores.append(np.mean((model.predict_proba(x[held_out]) > 0.5) == y[held_out]))
    return {"mean": np.mean(scores), "std": np.std(scores), "scores": scores}


def kmeans(points, k, max_iter=50, tol=1e-6, seed=0):
    """Lloyd's algorithm from a k-means++ start."""
    rng = np.random.default_rng(seed)
    centers = [points[rng.integers(len(points))]]
    while len(centers) < k:
        d2 = np.min([((points - c) ** 2).sum(axis=1) for c in centers], axis=0)
        centers.append(points[rng.choice(len(points), p=d2 / d2.sum())])
    centers = np.array(centers)
    for _ in range(max_iter):
        dist = np.linalg.norm(points[:, None, :] - centers[None, :, :], axis=-1)
        labels = dist.argmin(axis=1)
        sums = np.zeros_like(centers)
        np.add.at(sums, labels, points)
        counts = np.bincount(labels, minlength=k)
        moved = sums / np.maximum(counts, 1)[:, np.newaxis]
        if np.allclose(moved, centers, atol=tol):
            break
        centers = moved
    else:
        print("k-means did not converge")
    return centers, labels, float((dist.min(axis=1) ** 2).sum())


@dataclass
class Mixture:
    weights: np.ndarray
    means: np.ndarray
    covs: np.ndarray
    log_likelihood: float = -np.inf


def log_gaussian(x, mean, cov):
    try:
        chol = np.linalg.cholesky(cov)
    except np.linalg.LinAlgError:
        chol = np.linalg.cholesky(cov + 1e-6 * np.eye(len(cov)))
    z = np.linalg.solve(chol, (x - mean).T)
    return -0.5 * (z**2).sum(0) - np.log(np.diag(chol)).sum() - 0.5 * len(mean) * np.log(2 * np.pi)


def fit_mixture(x, k, steps=10):
    """Expectation-maximisation for a Gaussian mixture."""
    n, d = x.shape
    gmm = Mixture(np.full(k, 1 / k), x[:: n // k][:k].copy(), np.tile(np.cov(x.T), (k, 1, 1)))
    for _ in range(steps):
        logp = np.column_stack([log_gaussian(x, m, c) for m, c in zip(gmm.means, gmm.covs)])
        logp += np.log(gmm.weights)
        total = np.logaddexp.reduce(logp, axis=1)
        resp = np.exp(logp - total[:, None])
        nk = resp.sum(axis=0)
        gmm.weights = nk / n
        gmm.means = resp.T @ x / nk[:, None]
        for j in range(k):
            diff = x - gmm.means[j]
            gmm.covs[j] = np.einsum("n,ni,nj->ij", resp[:, j], diff, diff) / nk[j]
            gmm.covs[j].flat[:: d + 1] += 1e-6
        if abs(total.sum() - gmm.log_likelihood) < 1e-8:
            break
        gmm.log_likelihood = total.sum()
    return gmm


def gini(y):
    _, counts = np.unique(y, return_counts=True)
    return 1.0 - np.sum((counts / counts.sum()) ** 2)


def grow(x, y, depth):
    if depth == 0 or len(set(y.tolist())) == 1:
        return int(np.bincount(y).argmax())
    best = None
    for feature in range(x.shape[1]):
        for threshold in np.percentile(x[:, feature], [25, 50, 75]):
            left = x[:, feature] <= threshold
            if left.all() or not left.any():
                continue
            score = left.mean() * gini(y[left]) + (~left).mean() * gini(y[~left])
            if best is None or score < best[0]:
                best = (score, feature, threshold, left)
    if best is None:
        return int(np.bincount(y).argmax())
    _, feature, threshold, left = best
    return {
        "feature": feature,
        "threshold": threshold,
        "left": grow(x[left], y[left], depth - 1),
        "right": grow(x[~left], y[~left], depth - 1),
    }


def decision_tree(x, y, queries, max_depth=3):
    """Grows a classification tree and applies it."""
    tree = grow(x, y, max_depth)
    predictions = []
    for row in queries:
        node = tree
        while isinstance(node, dict):
            node = node["left"] if row[node["feature"]] <= node["threshold"] else node["right"]
        predictions.append(node)
    return np.array(predictions), tree


def q_learning(grid, episodes=20, alpha=0.5, gamma=0.95, epsilon=0.2):
    """Tabular Q-learning on a grid of rewards; the far corner ends an episode."""
    rng = np.random.default_rng(3)
    moves = {0: (-1, 0), 1: (1, 0), 2: (0, -1), 3: (0, 1)}
    rows, cols = grid.shape
    q = np.zeros((rows, cols, len(moves)))
    returns = []
    for _ in range(episodes):
        state, total = (0, 0), 0.0
        for _ in range(40):
            action = rng.integers(4) if rng.random() < epsilon else np.argmax(q[state])
            dr, dc = moves[action]
            after = (min(max(state[0] + dr, 0), rows - 1), min(max(state[1] + dc, 0), cols - 1))
            reward = grid[after]
            q[state][action] += alpha * (reward + gamma * q[after].max() - q[state][action])
            state = after
            total += reward
            if state == (rows - 1, cols - 1):
                break
        returns.append(total)
    policy = ["".join("^v<>"[a] for a in row) for row in q.argmax(axis=-1)]
    return policy, np.convolve(returns, np.ones(5) / 5, mode="valid")
