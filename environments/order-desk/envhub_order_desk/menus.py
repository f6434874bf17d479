"""Shops and their menus. No shop, and no item, is in two splits."""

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


def draw_menu(split: str, rng: np.random.Generator) -> Menu:
    shop, sizes, items = _SHOPS[split][rng.integers(len(_SHOPS[split]))].split(": ")
    stock = [items.split(", ")[index] for index in rng.permutation(items.count(",") + 1)]
    return Menu(shop, tuple(sizes.split(", ")), tuple(stock[:_SOLD]), tuple(stock[_SOLD:]))
