"""Generated data for the tutorials: the listings of a second-hand shop, and its customers' messages."""

import csv
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from sennit.errors import Place, SennitError
from sennit.files import atomically, display, write_lines

_LISTINGS, _NEW_LISTINGS, _CHATS = 400, 10, 200
_SIDE = 160
_COLOURS = {
    "red": (205, 50, 50),
    "green": (50, 150, 80),
    "blue": (50, 95, 200),
    "yellow": (230, 190, 40),
    "black": (45, 45, 50),
}
_SHAPES: dict[str, list[tuple[str, list[int]]]] = {
    "mug": [("ring", [55, 35, 90, 70]), ("rectangle", [20, 22, 70, 82])],
    "lamp": [
        ("polygon", [35, 10, 65, 10, 82, 48, 18, 48]),
        ("rectangle", [47, 48, 53, 84]),
        ("ellipse", [30, 80, 70, 92]),
    ],
    "hat": [("ellipse", [5, 60, 95, 82]), ("rectangle", [28, 22, 72, 70])],
    "bag": [("ring", [32, 12, 68, 60]), ("polygon", [20, 38, 80, 38, 88, 88, 12, 88])],
    "chair": [("rectangle", [25, 8, 33, 94]), ("rectangle", [25, 50, 77, 59]), ("rectangle", [69, 50, 77, 94])],
}
"""What each product is drawn from, on a square of 100."""
_PRICES = {"mug": 8, "hat": 20, "bag": 35, "lamp": 50, "chair": 80}
_CONDITIONS = {
    "Brand new, still in its box": 1.4,
    "Hardly used": 1.15,
    "In good condition": 1.0,
    "A few scratches": 0.8,
    "Damaged, sold for parts": 0.5,
}
_ENDINGS = ("", ". Must go this week", ". Collection only", ". Ships tomorrow", "!")
_BRANDS = {"Everyday": 0.8, "Northfield": 1.0, "Atelier": 1.5}
_COMPLAINTS = {
    "replace": ("My {} arrived broken.", "The {} is cracked on one side.", "There is a big dent in the {} you sent."),
    "refund": ("I want my money back for the {}.", "I changed my mind about the {}.", "Can I return this {}?"),
    "trace": ("Where is my {}?", "The {} still has not come.", "I have waited two weeks for my {}."),
}
_ORDERS = ("{complaint} Order {order}.", "Order {order}: {complaint}", "Hello! {complaint} It is order {order}.")


def write_practice_data(name: str, folder: Path) -> None:
    """Writes the data set `shop` or `chats` into a new folder."""
    if folder.exists():
        fix = "use the data that is there, or name a new folder."
        raise SennitError("output-occupied", "exists already.", fix, Place(display(folder)))
    with atomically(folder, folder=True) as scratch:
        _WRITERS[name](scratch, random.Random(0))


def _write_shop(folder: Path, rng: random.Random) -> None:
    """Only the photo says what a product is, and only the title what state it is in. Its price depends on both."""
    (folder / "photos").mkdir()
    listings, captions = list[dict[str, object]](), []
    for number in range(1, _LISTINGS + _NEW_LISTINGS + 1):
        kind, colour, condition, brand = (rng.choice(list(of)) for of in (_SHAPES, _COLOURS, _CONDITIONS, _BRANDS))
        photo, age = f"photos/{number}.jpg", rng.randrange(15)
        _drawing(kind, colour, rng).save(folder / photo, quality=90)
        price = _PRICES[kind] * _CONDITIONS[condition] * _BRANDS[brand] * 0.97**age * rng.gauss(1, 0.05)
        about = {"id": number, "photo": photo, "title": condition + rng.choice(_ENDINGS), "brand": brand, "age": age}
        listings.append(about | ({"price": f"{price:.2f}"} if number <= _LISTINGS else {}))
        captions.append({"photo": photo, "caption": f"a {colour} {kind}"})
    _write_table(folder / "listings.csv", listings[:_LISTINGS])
    _write_table(folder / "new.csv", listings[_LISTINGS:])
    _write_table(folder / "captions.csv", captions[:_LISTINGS])


def _drawing(kind: str, colour: str, rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (2 * _SIDE, 2 * _SIDE), tuple(rng.randint(222, 245) for _ in range(3)))
    draw, scale = ImageDraw.Draw(picture), rng.uniform(0.65, 0.95) * picture.width / 100
    corner = [rng.uniform(0, picture.width - 100 * scale) for _ in range(2)]
    fill = tuple(value + rng.randint(-15, 15) for value in _COLOURS[colour])
    for shape, numbers in _SHAPES[kind]:
        points = [corner[at % 2] + scale * number for at, number in enumerate(numbers)]
        if shape == "ring":
            draw.ellipse(points, outline=fill, width=round(6 * scale))
        else:
            getattr(draw, shape)(points, fill)
    return picture.reduce(2)


def _write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _write_chats(folder: Path, rng: random.Random) -> None:
    rows = []
    for _ in range(_CHATS):
        kind, action, order = rng.choice(list(_SHAPES)), rng.choice(list(_COMPLAINTS)), rng.randrange(100, 1000)
        message = rng.choice(_ORDERS).format(complaint=rng.choice(_COMPLAINTS[action]).format(kind), order=order)
        turns = {"user": message, "assistant": f"Ticket {order}: {action} {kind}"}
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns.items()]})
    write_lines(folder / "tickets.jsonl", rows)


_WRITERS: dict[str, Callable[[Path, random.Random], None]] = {"shop": _write_shop, "chats": _write_chats}
