"""Simulation and optimisation, written in plain numpy with no thought for the compiler."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np


@dataclass(frozen=True)
class Gas:
    box: float = 6.0
    dt: float = 0.002
    cutoff: float = 2.5


def lennard_jones(pos, gas):
    delta = pos[:, None] - pos[None]
    delta -= gas.box * np.round(delta / gas.box)
    r2 = np.einsum("ijk,ijk->ij", delta, delta)
    np.fill_diagonal(r2, np.inf)
    inv6 = np.where(r2 < gas.cutoff**2, r2**-3, 0.0)
    force = ((48 * inv6**2 - 24 * inv6) / r2)[..., None] * delta
    return force.sum(axis=1), np.triu(4 * (inv6**2 - inv6), k=1).sum()


def molecular_dynamics(gas, side=3, steps=20):
    """Velocity Verlet from a square lattice; yields the energies as it goes."""
    pos = (np.indices((side, side)).reshape(2, -1).T + 0.5) * gas.box / side
    vel = np.random.default_rng(0).standard_normal(pos.shape)
    vel -= vel.mean(axis=0)
    force, potential = lennard_jones(pos, gas)
    for step in range(steps):
        vel += 0.5 * gas.dt * force
        pos = (pos + gas.dt * vel) % gas.box
        force, potential = lennard_jones(pos, gas)
        vel += 0.5 * gas.dt * force
        if step % 5 == 0:
            yield {"step": step, "kinetic": 0.5 * np.sum(vel**2), "potential": potential}


def sir(t, y, beta, gamma):
    s, i, _ = y
    return np.array([-beta * s * i, beta * s * i - gamma * i, gamma * i])


def rk4(f, y0, times):
    ys = np.empty((len(times), len(y0)))
    ys[0] = y0
    for n, (t, h) in enumerate(zip(times, np.diff(times))):
        k1 = f(t, ys[n])
        k2 = f(t + h / 2, ys[n] + h / 2 * k1)
        k3 = f(t + h / 2, ys[n] + h / 2 * k2)
        k4 = f(t + h, ys[n] + h * k3)
        ys[n + 1] = ys[n] + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return ys


def epidemic(population, draws=5, days=40):
    """The SIR model under uncertain rates, with noisy reports of the cases."""
    rng = np.random.default_rng(7)
    times = np.linspace(0, days, days + 1)
    peaks, reports = [], []
    for beta, gamma in zip(rng.gamma(20, 0.02, draws), rng.beta(10, 90, draws)):
        ys = rk4(partial(sir, beta=beta, gamma=gamma), [0.99, 0.01, 0.0], times)
        peaks.append(times[ys[:, 1].argmax()])
        new_cases = -np.diff(ys[:, 0]) * population
        reports.append(rng.negative_binomial(10, 10 / (10 + new_cases)))
    return np.quantile(peaks, [0.05, 0.5, 0.95]), np.vstack(reports)


def price_options(spot, strike, rate, vol, years, paths=500, steps=12):
    """Monte Carlo prices of three options, with the drawdown and Black-Scholes to check."""
    assert vol > 0, "volatility must be positive"
    rng = np.random.default_rng(42)
    dt = years / steps
    z = rng.standard_normal((paths // 2, steps))
    z = np.r_[z, -z]
    growth = np.exp((rate - vol**2 / 2) * dt + vol * math.sqrt(dt) * z)
    s = spot * np.cumprod(np.insert(growth, 0, 1.0, axis=1), axis=1)
    payoffs = {
        "european": lambda s: s[:, -1] - strike,
        "asian": lambda s: s.mean(axis=1) - strike,
        "lookback": lambda s: s.max(axis=1) - strike,
    }
    discount = math.exp(-rate * years)
    prices = {name: discount * f(s).clip(min=0).mean() for name, f in payoffs.items()}
    d1 = (math.log(spot / strike) + (rate + vol**2 / 2) * years) / (vol * years**0.5)
    n1, n2 = (0.5 * (1 + math.erf(d / math.sqrt(2))) for d in (d1, d1 - vol * years**0.5))
    prices["exact"] = spot * n1 - strike * discount * n2
    prices["drawdown"] = (1 - s / np.maximum.accumulate(s, axis=1)).max(axis=1).mean()
    return prices


def anneal_tour(cities, steps=300, temperature=1.0, cooling=0.98):
    """A travelling salesman's tour by simulated annealing with 2-opt moves."""
    rng = np.random.default_rng(5)
    x, y = cities.T
    dist = np.sqrt(np.subtract.outer(x, x) ** 2 + np.subtract.outer(y, y) ** 2)

    def length(tour):
        return dist[tour, np.roll(tour, -1)].sum()

    tour = np.arange(len(cities))
    rng.shuffle(tour)
    best = current = length(tour)
    best_tour = tour.copy()
    for _ in range(steps):
        i, j = sorted(rng.choice(len(tour), size=2, replace=False))
        trial = np.concatenate((tour[:i], tour[i : j + 1][::-1], tour[j + 1 :]))
        change = length(trial) - current
        if change < 0 or rng.random() < math.exp(-change / temperature):
            tour, current = trial, current + change
            if current < best:
                best, best_tour = current, tour.copy()
        temperature *= cooling
    return best_tour.tolist(), best
