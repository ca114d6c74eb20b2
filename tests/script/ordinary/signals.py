"""Filters and signal processing, written in plain numpy with no thought for the compiler."""

from collections import namedtuple

import numpy as np

Estimate = namedtuple("Estimate", ["mean", "cov"])


class KalmanFilter:
    def __init__(self, dt, process_noise, sensor_noise):
        eye = np.eye(2)
        self.F = np.block([[eye, dt * eye], [np.zeros((2, 2)), eye]])
        self.H = np.hstack([eye, np.zeros((2, 2))])
        self.Q = process_noise * np.kron([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]], eye)
        self.R = sensor_noise * eye
        self.x = np.zeros(4)
        self.P = np.diag([10.0, 10.0, 1.0, 1.0])

    def predict(self):
        self.x = self.F @ self.x
        self.P = self.F @ self.P @ self.F.T + self.Q

    def update(self, z):
        s = self.H @ self.P @ self.H.T + self.R
        gain = self.P @ self.H.T @ np.linalg.inv(s)
        self.x += gain @ (z - self.H @ self.x)
        self.P = (np.identity(4) - gain @ self.H) @ self.P

    @property
    def estimate(self):
        return Estimate(self.x.copy(), self.P.copy())


def track(measurements, dt=0.1):
    """A constant-velocity Kalman filter; a row of NaN is a missed measurement."""
    kf = KalmanFilter(dt, process_noise=0.5, sensor_noise=0.2)
    estimates = []
    for z in measurements:
        kf.predict()
        if not np.isnan(z).any():
            kf.update(z)
        estimates.append(kf.estimate)
    return np.stack([e.mean for e in estimates]), estimates[-1]


def systematic_resample(weights, rng):
    n = weights.size
    positions = (rng.uniform() + np.arange(n)) / n
    cumulative = np.cumsum(weights)
    cumulative[-1] = 1.0
    return np.searchsorted(cumulative, positions)


def particle_filter(ranges, landmarks, n=200, seed=0):
    """Locates a robot from its distances to landmarks."""
    rng = np.random.default_rng(seed)
    particles = rng.multivariate_normal([0, 0], 4 * np.eye(2), size=n)
    weights = np.ones(n) / n
    path = np.empty((len(ranges), 2))
    resampled = 0
    for t, observed in enumerate(ranges):
        particles += 0.1 * rng.standard_t(4, size=particles.shape)
        expected = np.hypot(*(particles[:, None] - landmarks).transpose(2, 0, 1))
        with np.errstate(under="ignore"):
            weights *= np.exp(-0.5 * np.square(expected - observed).sum(axis=1))
        weights += 1e-300
        weights /= weights.sum()
        path[t] = np.average(particles, weights=weights, axis=0)
        if 1.0 / np.sum(weights**2) < n / 2:
            particles = particles[systematic_resample(weights, rng)]
            weights.fill(1.0 / n)
            resampled += 1
    return path, resampled


def hz_to_mel(f):
    return 2595 * np.log10(1 + f / 700)


def log_mel(audio, rate=8000, n_fft=128, hop=64, n_mels=12):
    """A log-mel spectrogram with its deltas, and each frame's strongest frequency."""
    audio = np.append(audio[0], audio[1:] - 0.97 * audio[:-1])
    audio = np.pad(audio, n_fft // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(audio, n_fft)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(n_fft), axis=-1)) ** 2
    freqs = np.fft.rfftfreq(n_fft, d=1 / rate)
    edges = 700 * (10 ** (np.linspace(0, hz_to_mel(rate / 2), n_mels + 2) / 2595) - 1)
    bank = np.array([np.interp(freqs, edges[i : i + 3], [0, 1, 0]) for i in range(n_mels)])
    mel = 10 * np.log10(np.maximum(power @ bank.T, 1e-10))
    deltas = np.diff(mel, axis=0, prepend=mel[:1])
    return np.c_[mel, deltas].astype(np.float32), freqs[power.argmax(axis=1)]


def find_edges(image, sigma=1.0):
    """Equalises an image, blurs it, and thresholds its gradient by Otsu's method."""
    hist, bins = np.histogram(image.ravel(), bins=256, range=(0, 256))
    cdf = hist.cumsum() / hist.sum()
    flat = np.interp(image.ravel(), bins[:-1], cdf).reshape(image.shape)
    y, x = np.mgrid[-2:3, -2:3]
    kernel = np.exp(-(x**2 + y**2) / (2 * sigma**2))
    kernel /= kernel.sum()
    padded = np.pad(flat, 2, mode="edge")
    blurred = np.zeros_like(flat)
    h, w = flat.shape
    for i, j in np.ndindex(kernel.shape):
        blurred += kernel[i, j] * padded[i : i + h, j : j + w]
    gy, gx = np.gradient(blurred)
    strength = np.hypot(gx, gy)
    counts, edges = np.histogram(strength, bins=32)
    mids = (edges[:-1] + edges[1:]) / 2
    below = np.cumsum(counts)
    above = below[-1] - below
    moment = np.cumsum(counts * mids)
    with np.errstate(divide="ignore", invalid="ignore"):
        between = below * above * (moment / below - (moment[-1] - moment) / above) ** 2
    return (strength > mids[np.nanargmax(between)]).astype(np.uint8) * 255


def forecast(series, period, horizon, order=2):
    """Trend, season and an autoregression of what is left."""
    if series.ndim != 1:
        raise ValueError(f"expected one series, got shape {series.shape}")
    t = np.arange(len(series))
    trend = np.polyfit(t, series, deg=1)
    detrended = series - np.polyval(trend, t)
    season = np.array([np.median(detrended[i::period]) for i in range(period)])
    rest = detrended - np.resize(season, len(series))
    lags = np.column_stack([rest[order - k - 1 : len(rest) - k - 1] for k in range(order)])
    coef, *_ = np.linalg.lstsq(lags, rest[order:], rcond=None)
    recent = list(rest[-order:])
    for _ in range(horizon):
        recent.append(np.dot(coef, recent[: -order - 1 : -1]))
    future = np.arange(len(series), len(series) + horizon)
    return np.polyval(trend, future) + season[future % period] + recent[order:]
