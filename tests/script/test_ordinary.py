"""Twenty programs in plain numpy, compiled as they were written. Never edit one to make it pass."""

import dataclasses
import inspect

import numpy as np
import pytest

import farcall
from tests.script.ordinary import learning, searching, signals, simulating
from tests.support.scripts import run_plainly

rng = np.random.default_rng(0)
LABELS = np.arange(48) % 3
POINTS = rng.normal(size=(48, 2)) + 4 * np.eye(3, 2)[LABELS]
PATH = np.cumsum(rng.normal(0.1, 0.05, (12, 2)), axis=0)
LANDMARKS = np.array([[0.0, 4], [4, 0], [-3, -3]])
MAZE = np.where(np.arange(36).reshape(6, 6) % 7 == 3, np.inf, 1 + rng.random((6, 6)))
WORDS = ["<end>", "the", "cat", "sat", "on", "a", "mat"]
DOCUMENTS = ["The cat, and a dog", "A history of the cat in Rome", "Dog days", "Rome in a day"]


def distributions(rows, columns):
    return rng.dirichlet(np.ones(columns), rows)


PROGRAMS = {
    learning.train_mlp: (POINTS, LABELS),
    learning.cross_validate: (POINTS, LABELS == 0),
    learning.kmeans: (POINTS, 3),
    learning.fit_mixture: (POINTS, 2),
    learning.decision_tree: (POINTS, LABELS, POINTS[::5] + 0.3),
    learning.q_learning: (-rng.random((3, 4)),),
    signals.track: (np.where(np.arange(12)[:, None] == 5, np.nan, PATH),),
    signals.particle_filter: (np.linalg.norm(PATH[:, None] - LANDMARKS, axis=2), LANDMARKS),
    signals.log_mel: (np.sin(np.arange(600) ** 2 / 900) + 0.1 * rng.normal(size=600),),
    signals.find_edges: (rng.integers(0, 256, (12, 16), np.uint8),),
    signals.forecast: (np.arange(40) % 4 + 0.2 * np.arange(40) + rng.normal(size=40), 4, 6),
    searching.beam_search: (rng.normal(size=(7, 4)), rng.normal(size=(4, 7)), WORDS),
    searching.viterbi: (
        "The cat sat on a rug.",
        ["DET", "NOUN", "VERB"],
        {word: index for index, word in enumerate(WORDS)},
        np.array([0.8, 0.2, 0.0]),
        distributions(3, 3),
        distributions(3, 8),
    ),
    searching.a_star: (MAZE, (0, 0), (5, 5)),
    searching.communities: (np.array([[0, 1], [1, 2], [1, 3], [4, 5], [5, 6], [6, 6]]), 8),
    searching.search_documents: (DOCUMENTS, "cat history"),
    simulating.molecular_dynamics: (simulating.Gas(box=4.5),),
    simulating.epidemic: (10_000,),
    simulating.price_options: (100.0, 105.0, 0.03, 0.2, 1.0),
    simulating.anneal_tour: (rng.random((9, 2)),),
}
KEYWORDS = {learning.cross_validate: {"lr": 0.3, "batch_size": 8}}


def assert_alike(found, expected):
    """The same types all the way down. Native code may round a sum differently."""
    assert type(found) is type(expected)
    if dataclasses.is_dataclass(expected):
        assert_alike(vars(found), vars(expected))
    elif isinstance(expected, dict):
        assert_alike(list(found.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif np.asarray(expected).dtype.kind == "f":
        tolerance = np.sqrt(np.finfo(np.asarray(expected).dtype).eps)
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-12, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture
def session(server):
    with server.connect() as opened:
        yield opened


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_it_gives_on_a_server_what_it_gives_in_python(program, session, capsys):
    args, keywords = PROGRAMS[program], KEYWORDS.get(program, {})
    machine = session.load(farcall.script(program))
    if inspect.isgeneratorfunction(program):
        found, expected = list(machine.stream(*args)), list(program(*args))
    else:
        found, printed = machine(*args, **keywords), capsys.readouterr().out
        expected = run_plainly(program, *args, **keywords)
        assert printed == capsys.readouterr().out
    assert_alike(found, expected)
