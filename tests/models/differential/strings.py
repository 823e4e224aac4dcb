"""Random nodes that work on strings."""

from tests.models.differential.nodes import node, words
from tests.support.operator_cases import I64


@node("StringConcat Equal")
def two_strings(d, op):
    shape = d.shape(2)
    return [words(d, shape), words(d, d.like(shape))], {}


@node("StringSplit RegexFullMatch")
def strings(d, op):
    options = d.pick({}, {"delimiter": " "}, {"delimiter": ","}) | d.pick({}, {"maxsplit": 1})
    options |= {"pattern": d.pick(r"\w+", "a|.. ?.", ""), "outputs": 1 + (op == "StringSplit")}
    return [words(d, d.shape(d.pick(1, 2)))], options


@node("StringNormalizer")
def normalise_strings(d, op):
    options = {"case_change_action": d.pick("NONE", "LOWER", "UPPER"), "locale": "C"}
    options |= {"is_case_sensitive": d.pick(0, 1), **d.pick({}, {"stopwords": ["the", "a"]})}
    shape = [*d.pick([], [1]), d.randint(1, 4)]
    return [words(d, shape, "a", "The", "the", "Cat", "a cat", "")], options


@node("TfIdfVectorizer")
def grams(d, op):
    least, pool = d.pick(1, 2), [0, 1, 2, 0, 1, 2, 2]
    x = d.array(d.pick([7], [2, 6], [1, 1]), I64, 0, 3)
    options = {
        "mode": d.pick("TF", "IDF", "TFIDF"),
        "min_gram_length": least,
        "max_gram_length": d.randint(least, 2),
        "max_skip_count": d.randint(0, 2),
        "ngram_counts": [0, 3],
        "ngram_indexes": d.sample(range(5), 5),
        **d.pick({}, {"weights": [0.5, 1.0, 2.0, 3.0, 4.0]}),
    }
    if d.pick(True, False):
        return [x], {**options, "pool_int64s": pool}
    return [x.astype(str).astype(object)], {**options, "pool_strings": list(map(str, pool))}
