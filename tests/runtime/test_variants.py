"""The table of what a program has built."""

import gc

from jetfold._runtime.variants import MOST_VARIANTS, Variant, Variants


class Part:
    pass


def test_a_variant_is_built_once_even_if_the_compiler_declines():
    table, part, built = Variants(), Part(), []
    for length in (1, 2, 1, 1):
        assert table.get(part, Variant(length=length), lambda: built.append(None)) is None
    assert (len(built), table.hits, table.misses) == (2, 2, 2)


def test_the_least_recently_used_variant_of_a_part_goes_first():
    table, part, other = Variants(), Part(), Part()
    table.get(other, Variant(), lambda: "other")
    for length in range(3 * MOST_VARIANTS):
        assert table.get(part, Variant(), lambda n=length: n) == 0
        table.get(part, Variant(length=length), lambda: "first")
    assert len(table) == MOST_VARIANTS + 1
    assert table.get(part, Variant(length=0), lambda: "second") == "second"
    assert table.get(other, Variant(), lambda: "again") == "other"


def test_a_parts_variants_go_with_it():
    table, part = Variants(), Part()
    table.get(part, Variant(), list)
    del part
    gc.collect()
    assert len(table) == 0
