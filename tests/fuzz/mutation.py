"""Changes to JSON that keep it JSON. Flipping bytes seldom turns a number into a list."""

import json

AWKWARD = (
    *(None, True, False, 0, 1, 2, 3, -1, 0.5, 1e-320, 1e29, 1e308, 2**31, 2**63, 10**400),
    *(float("nan"), float("inf"), "", "0", "nan", "../outside", "\0", "\ud800", "(", "a{99999999999}"),
    *([], [[]], [None], [0], [1, 2], [""], {}, {"": None}, {"a": {}}),
)


def mutate_json(data, rng):
    """Replace, remove or repeat one value; None if `data` is not a JSON array or object."""
    try:
        root = json.loads(data)
        slots = list(_slots(root))
        if not slots:
            return None
        container, key = rng.choice(slots)
        donor, donor_key = rng.choice(slots)
        donated = json.loads(json.dumps(donor[donor_key]))
        match rng.randrange(6):
            case 0:
                del container[key]
            case 1:
                container[key] = donated
            case 2 if isinstance(container, list):
                container.insert(key, donated)
            case 2:
                container[str(donor_key)] = donated
            case _:
                container[key] = rng.choice(AWKWARD)
        return json.dumps(root).encode()
    except (ValueError, RecursionError):
        return None


def _slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])
