"""Shops and their menus. No shop, and no item, is in two splits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Menu:
    shop: str
    sizes: tuple[str, ...]
    items: tuple[str, ...]
    unsold: tuple[str, ...]
    """What such a shop might sell, and this one does not."""


# A shop, its sizes, and its items.
_SHOPS = {
    "train": (
        "coffee bar: small, medium, large: latte, mocha, espresso, cortado, americano, flat white, chai, cocoa",
        "pizzeria: personal, family: margherita, marinara, calzone, diavola, funghi, bianca, focaccia, capricciosa",
        "burger stand: single, double: hamburger, cheeseburger, bean burger, hot dog, patty melt, slider, fish burger",
        "juice bar: short, tall: lemonade, orange juice, mango lassi, smoothie, iced tea, limeade, kombucha",
        "deli: half, whole: reuben, club sandwich, tuna melt, falafel wrap, panini, baguette, egg roll, gyro",
        "soup kitchen: cup, bowl: minestrone, borscht, chowder, gazpacho, goulash, lentil soup, bisque, gumbo",
        "bakery: mini, regular: croissant, muffin, bagel, scone, brioche, pretzel, eclair, doughnut",
        "florist: modest, grand: rose bouquet, tulip bouquet, wreath, orchid, fern, cactus, bonsai, garland",
    ),
    "val": (
        "ice cream van: kids, standard, jumbo: sundae, sorbet, gelato, milkshake, parfait, granita, affogato",
        "print shop: pocket, poster: map, calendar, photo, banner, flyer, portrait, chart, sticker",
    ),
    "test": (
        "noodle house: light, hearty: ramen, udon, pho, laksa, soba, pad thai, chow mein, japchae",
        "outfitter: youth, adult, oversize: jacket, hoodie, cap, scarf, vest, poncho, jersey, apron",
    ),
}
_SOLD = 5

# What invented menus are made of. No size or item of `val` or `test` can come of them.
_SIZES = """tiny petite compact narrow slim junior basic plain classic normal average deluxe super mega giant huge king
grande wide long thick thin heavy full extra triple travel party senior baby child lunch dinner snack pint quart bulk
economy premium royal""".split()  # noqa: SIM905
_WORDS = """apple basket bean bell berry boat book box bread brush butter cake candle chair cheese cherry clock corn
cream drum fire flower fruit ginger glove grape hammer honey kettle lamp lemon maple melon moon mug nut olive pan peach
pencil pepper pie pillow plum pot rice ring rope salad shirt shoe soap sock spoon star stone sugar sun toast towel wheel
wood""".split()  # noqa: SIM905
_ONSETS = "b bl br c ch cr d dr f fl g gr h j k l ll m n nn p pl r s sh sp st t tr tt v w z zz".split()  # noqa: SIM905
_VOWELS = "a a e e i i o o u ai ee oo ou".split()  # noqa: SIM905
_ENDINGS = ("", "", "", "l", "m", "n", "r", "s", "t", "ck", "ng")


def draw_menu(split: str, rng: np.random.Generator) -> Menu:
    shop, sizes, items = _SHOPS[split][rng.integers(len(_SHOPS[split]))].split(": ")
    stock = [items.split(", ")[index] for index in rng.permutation(items.count(",") + 1)]
    return Menu(shop, tuple(sizes.split(", ")), tuple(stock[:_SOLD]), tuple(stock[_SOLD:]))


def invent_menu(rng: np.random.Generator) -> Menu:
    """Make up a shop whose names no other has, so that they can only be copied, and not learnt by heart."""

    def pick(options: Sequence[str]) -> str:
        return options[int(rng.integers(len(options)))]

    def word() -> str:
        if rng.random() < 0.6:
            return pick(_WORDS)
        return "".join(pick(_ONSETS) + pick(_VOWELS) for _ in range(rng.integers(2, 4))) + pick(_ENDINGS)

    # A size may be any word too, so that only its place tells it from an item.
    names: dict[str, None] = {}
    sizes = int(rng.integers(2, 4))
    while len(names) < sizes:
        names[pick(_SIZES) if rng.random() < 0.5 else word()] = None
    while len(names) <= sizes + _SOLD:
        names[word() if rng.random() < 0.7 else pick(_WORDS) + pick(("", " ")) + word()] = None
    *sold, unsold = names
    return Menu("market stall", tuple(sold[:sizes]), tuple(sold[sizes:]), (unsold,))
