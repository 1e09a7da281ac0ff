"""The fuzz targets on their seeds and on a few seeded mutations, which needs no atheris."""

import random
from contextlib import suppress

import pytest

from budwood.errors import BudwoodError
from fuzz.mutation import mutate_json
from fuzz.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_their_mutations_handled(name, tmp_path):
    check, seeds = TARGETS[name]
    for seed in seeds:
        check(seed, tmp_path)
    rng = random.Random(0)
    for _ in range(40):
        seed = rng.choice(seeds)
        at = rng.randrange(len(seed))
        with suppress(BudwoodError):
            check(mutate_json(seed, rng) or seed[:at] + rng.randbytes(1) + seed[at + 1 :], tmp_path)
