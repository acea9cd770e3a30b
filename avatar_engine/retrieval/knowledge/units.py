"""Units of measurement and currencies, by the words and signs that people write for them."""

from typing import NamedTuple


class Unit(NamedTuple):
    """`size` is in the dimension's own unit. Each currency is a dimension, as rates change."""

    dimension: str
    size: float

    @property
    def kind(self) -> str:
        return "money" if self.dimension in _CURRENCIES else self.dimension


_CURRENCIES = {
    "usd": "$ dollar buck",
    "eur": "€ euro",
    "gbp": "£ quid",
    "jpy": "¥ yen",
    "inr": "₹ rupee",
    "chf": "franc",
}
_SIZES: dict[str, dict[str, float]] = {
    "length": {
        "mm millimeter millimetre": 1e-3,
        "cm centimeter centimetre": 0.01,
        "m meter metre": 1,
        "km kilometer kilometre": 1000,
        'in inch inches "': 0.0254,
        "ft foot feet": 0.3048,
        "yd yard": 0.9144,
        "mi mile": 1609.344,
    },
    "mass": {
        "mg milligram": 1e-3,
        "g gram": 1,
        "kg kilo kilogram": 1000,
        "tonne ton": 1e6,
        "oz ounce": 28.349523125,
        "lb pound": 453.59237,
    },
    "time": {
        "ms millisecond": 1e-3,
        "sec second": 1,
        "min minute": 60,
        "h hr hour": 3600,
        "day": 86_400,
        "week": 604_800,
        "month": 2_629_800,
        "yr year": 31_557_600,
    },
    "data": {"kb kilobyte": 1e-3, "mb megabyte": 1, "gb gig gigabyte": 1e3, "tb terabyte": 1e6},
    "volume": {"ml milliliter millilitre": 1e-3, "l liter litre": 1, "gal gallon": 3.785411784},
    "power": {"w watt": 1, "kw kilowatt": 1000, "hp horsepower": 745.7},
    "speed": {"kph kmh": 1, "mph": 1.609344},
    "share": {"% percent": 1},
    **{code: {f"{code} {words}": 1} for code, words in _CURRENCIES.items()},
}
_UNITS = {
    word: Unit(dimension, size)
    for dimension, sizes in _SIZES.items()
    for words, size in sizes.items()
    for word in words.split()
}


def unit_of(word: str) -> Unit | None:
    word = word.strip(" .").lower()
    return _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)
