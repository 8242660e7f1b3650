import re

import pytest

from models.errors import SetupError
from models.families.common.options import boolean, integer, integer_list, number, read_options

TABLE = {
    "on": boolean(False),
    "size": integer(8, 2, 16),
    "scale": number(None, high=1),
    "ids": integer_list([]),
}
VALID = {
    "on": "true or false",
    "size": "an integer from 2 to 16",
    "scale": "a number from 0 to 1",
    "ids": "a list of integers from 0 to 100",
}
WRONG = {
    "on": [1, "true", None],
    "size": [1, 17, 4.0, True, "4"],
    "scale": [-0.1, 2, float("nan"), True, "0.5", None],
    "ids": [[], [101], [1.0], [True], 3],
}


def test_defaults_are_filled_in_in_the_tables_order():
    values = read_options("some", {"ids": [3], "scale": 1}, TABLE)
    assert list(values.items()) == [("on", False), ("size", 8), ("scale", 1), ("ids", [3])]
    assert read_options("some", {}, TABLE) == {"on": False, "size": 8, "scale": None, "ids": []}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in WRONG for value in WRONG[name]])
def test_a_wrong_value_is_refused_with_the_valid_ones(name, value):
    with pytest.raises(SetupError, match=re.escape(f"options: {name} must be {VALID[name]}, not {value!r}")):
        read_options("some", {name: value}, TABLE)
