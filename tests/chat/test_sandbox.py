"""One expression of a template cannot take unbounded time or memory."""

import pytest

from budwood.chat.sandbox import render
from budwood.errors import BudwoodError

BIG = "{% set s = 'a' * 1000000 %}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ [0] * 10**9 }}",
        "{{ 'a' | center(10**10) }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ '{:9999999999}'.format('a') }}",
        "{{ [[1]] | tojson(indent=10**10) }}",
        "{{ [1] | batch(10**10, 0) | list }}",
        BIG + "{{ s | replace('a', s) }}",
        BIG + "{{ s.replace('a', s) }}",
        BIG + "{{ s.join(s) }}",
        BIG + "{{ s | join(s) }}",
        BIG + "{{ [s] * 100000 }}",
        BIG + "{% set s = s ~ s %}" * 30,
        BIG + "{% set s = s + s %}" * 30,
        BIG + "{% set s = [s, s] %}" * 40 + "{{ s }}",
        "{% set n = 3 %}" + "{% set n = n * n %}" * 40,
        "{{ " + "1 + " * 100_000 + "1 }}",
    ],
    ids=lambda source: source[-36:],
)
def test_a_huge_expression_is_refused(source):
    with pytest.raises(BudwoodError, match=r"more than|longer than"):
        render(source, {})


def test_ordinary_expressions_keep_their_meaning():
    source = "{% set a, b = (1, 'x') %}{{ a ~ b ~ [2] ~ c }}{{ '-' * 3 }}{{ 2 ** 3 % 5 }}"
    source += "{{ ', '.join(['a', 'b']) }}{{ '{:>3}%d'.format(7) % 1 }}"
    assert render(source, {})[0] == "1x[2]---3a, b  71"


@pytest.mark.parametrize(
    "expression",
    ["range(99999)|map('center', 9999)|list", "('a' * 5000000)|sort", "('a ' * 5000000).split(' ')"],
)
def test_a_huge_list_is_refused(expression):
    with pytest.raises(BudwoodError, match="built a value of more than"):
        render(f"{{{{ ({expression})|length }}}}", {})
