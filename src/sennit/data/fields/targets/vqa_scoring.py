"""The VQA benchmark's accuracy, as its evaluation script of 2021 defines it."""

import re
from collections.abc import Sequence
from functools import lru_cache

from sennit.data.columns import comparable

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {"none": "0"} | {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
_ARTICLES = ("a", "an", "the")
_CONTRACTED = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll somebody's
    someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd there'd've
    there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's
    what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've
    wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
# A word that lacks one apostrophe gets it back. The script has this one entry the other way round.
_CONTRACTIONS = {
    word[: mark.start()] + word[mark.end() :]: word for word in _CONTRACTED.split() for mark in re.finditer("'", word)
} | {"somebody'd": "somebodyd"}
_ENOUGH_FOR_VOTES = 4


@lru_cache(maxsize=65536)
def normalised(answer: str) -> str:
    text, has_digit_comma = answer, re.search(r"\d,\d", answer)
    for mark in _PUNCTUATION:
        text = text.replace(mark, "" if has_digit_comma or f"{mark} " in answer or f" {mark}" in answer else " ")
    words = (_NUMBERS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in _ARTICLES)


def canonical(answers: Sequence[str]) -> list[str]:
    """Returns a question's answers as a prediction is compared with them."""
    if len(answers) < _ENOUGH_FOR_VOTES:
        return [comparable(answer) for answer in answers]
    return [normalised(answer) for answer in answers] if len(set(answers)) > 1 else list(answers)


def score(matches: int, total: int) -> float:
    """Each answer is left out in turn, and three matches among the rest are full marks."""
    if total < _ENOUGH_FOR_VOTES:
        return float(matches > 0)
    return (matches * min(1, (matches - 1) / 3) + (total - matches) * min(1, matches / 3)) / total


def accuracy(prediction: str, answers: Sequence[str]) -> float:
    if len(answers) < _ENOUGH_FOR_VOTES:
        prediction = comparable(prediction)
    elif len(set(answers)) > 1:
        prediction = normalised(prediction)
    return score(canonical(answers).count(prediction), len(answers))
