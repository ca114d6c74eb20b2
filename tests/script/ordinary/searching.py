"""Decoding and graph search, written in plain numpy with no thought for the compiler."""

import heapq
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np


class Hypothesis(NamedTuple):
    tokens: list
    score: float


def log_softmax(x):
    x = x - np.max(x)
    return x - np.log(np.sum(np.exp(x)))


def beam_search(embedding, projection, vocabulary, width=3, max_len=6, eos=0):
    """The best sentences of a bag-of-words language model."""
    beams = [Hypothesis([1], 0.0)]
    finished = []
    for _ in range(max_len):
        candidates = []
        for beam in beams:
            logp = log_softmax(np.tanh(embedding[beam.tokens].mean(axis=0)) @ projection)
            for token in np.argsort(-logp)[:width]:
                candidates.append(Hypothesis([*beam.tokens, int(token)], beam.score + logp[token]))
        candidates.sort(key=lambda h: h.score, reverse=True)
        beams = []
        for h in candidates[:width]:
            (finished if h.tokens[-1] == eos else beams).append(h)
        if not beams:
            break
    ranked = sorted(finished + beams, key=lambda h: -h.score / len(h.tokens) ** 0.7)
    return [(" ".join(vocabulary[t] for t in h.tokens).capitalize(), h.score) for h in ranked]


def viterbi(sentence, tags, lexicon, start, transition, emission):
    """Tags each word of a sentence with a hidden Markov model."""
    words = sentence.lower().strip(".").split()
    observed = [lexicon.get(w, len(lexicon)) for w in words]
    with np.errstate(divide="ignore"):
        log_a, log_b = np.log(transition), np.log(emission)
        score = np.log(start) + log_b[:, observed[0]]
    back = np.zeros((len(words), len(tags)), dtype=int)
    for t, o in enumerate(observed[1:], start=1):
        table = score[:, None] + log_a
        back[t] = table.argmax(axis=0)
        score = table.max(axis=0) + log_b[:, o]
    path = [int(score.argmax())]
    for pointers in back[:0:-1]:
        path.append(pointers[path[-1]])
    return list(zip(words, (tags[i] for i in reversed(path))))


def a_star(cost, start, goal):
    """The cheapest path across a grid; an infinite cost is a wall."""

    def neighbours(cell):
        r, c = cell
        for nr, nc in ((r + 1, c), (r - 1, c), (r, c + 1), (r, c - 1)):
            if 0 <= nr < cost.shape[0] and 0 <= nc < cost.shape[1] and np.isfinite(cost[nr, nc]):
                yield nr, nc

    frontier = [(0.0, start)]
    best = {start: 0.0}
    came_from = {}
    closed = set()
    while frontier:
        _, cell = heapq.heappop(frontier)
        if cell == goal:
            path = [cell]
            while path[-1] in came_from:
                path.append(came_from[path[-1]])
            return path[::-1], best[goal]
        if cell in closed:
            continue
        closed.add(cell)
        for other in neighbours(cell):
            g = best[cell] + cost[other]
            if g < best.get(other, float("inf")):
                best[other] = g
                came_from[other] = cell
                estimate = abs(goal[0] - other[0]) + abs(goal[1] - other[1])
                heapq.heappush(frontier, (g + estimate, other))
    return None, float("inf")


def communities(edges, n, damping=0.85):
    """Each connected component of a graph, with its member of highest PageRank."""
    graph = defaultdict(list)
    for a, b in edges.tolist():
        graph[a].append(b)
        graph[b].append(a)
    seen, components = set(), []
    for root in range(n):
        if root in seen:
            continue
        queue, members = deque([root]), []
        seen.add(root)
        while queue:
            node = queue.popleft()
            members.append(node)
            for other in graph[node]:
                if other not in seen:
                    seen.add(other)
                    queue.append(other)
        components.append(sorted(members))
    adjacency = np.zeros((n, n))
    adjacency[edges[:, 0], edges[:, 1]] = 1
    adjacency = np.maximum(adjacency, adjacency.T)
    np.fill_diagonal(adjacency, 0)
    leaders = {}
    for members in components:
        sub = adjacency[np.ix_(members, members)]
        degree = sub.sum(axis=0)
        walk = np.divide(sub, degree, out=np.zeros_like(sub), where=degree > 0)
        rank = np.full(len(members), 1 / len(members))
        for _ in range(20):
            rank = (1 - damping) / len(members) + damping * walk @ rank
        leaders[members[rank.argmax()]] = members
    return leaders


def search_documents(documents, query, top=2):
    """Ranks documents by the cosine of their TF-IDF vectors with the query's."""
    stop = {"the", "a", "of", "and", "in"}
    texts = [*documents, query]
    bags = [Counter(w for w in t.lower().replace(",", "").split() if w not in stop) for t in texts]
    index = {word: i for i, word in enumerate(sorted({w for bag in bags for w in bag}))}
    tf = np.zeros((len(bags), len(index)))
    for row, bag in enumerate(bags):
        for word, count in bag.items():
            tf[row, index[word]] = count
    idf = np.log((1 + len(bags)) / (1 + np.count_nonzero(tf, axis=0))) + 1
    vectors = tf * idf
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity = vectors[:-1] @ vectors[-1]
    order = np.argsort(similarity, kind="stable")[::-1][:top]
    return [(documents[i], round(float(similarity[i]), 3)) for i in order]
