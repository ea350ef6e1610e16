"""Formats, orders and devices read their options alike."""

import pytest

from fpsim import Device, Format, InputError
from fpsim.ieee.blocks import block_format
from fpsim.ieee.formats import as_format
from fpsim.options import parse_options
from fpsim.orders.registry import as_order

READERS = [
    (as_format, "e6m9", "bias", "20"),
    (block_format, "mxfp4", "scale", "ceil"),
    (as_order, "simd", "lanes", "4"),
    (Device, "a100", "sms", "4"),
]


@pytest.mark.parametrize(("read", "name", "key", "value"), READERS)
def test_case_and_spaces_do_not_matter(read, name, key, value):
    assert str(read(f"{name}: {key} = {value} ".upper())) == f"{name}:{key}={value}"


@pytest.mark.parametrize(("read", "name", "key", "value"), READERS)
def test_a_bad_option_is_named(read, name, key, value):
    for listed, message in (
        ("colour=red", f"{name}'? has no option 'colour'; its options are .*{key}"),
        ("", "has no option ''"),
        (f"{key}={value},{key}={value}", f"{name}'?: {key} is given twice"),
        (f"{key}=many", f"{key}.*'many'"),
        (key, f"{key}.*''"),
    ):
        with pytest.raises(InputError, match=message):
            read(f"{name}:{listed}")


def test_a_value_is_kept_as_written():
    path = r"C:\My Tables\a=b-c.npz"
    assert parse_options(f"h100:Table-File={path}", "device", ["table_file"]) == {"table_file": path}


def test_a_format_with_two_options_can_be_an_orders_option():
    outer = as_order("fabsum:outer=e9m30:specials=nan:bias=200,block=4").outer
    assert as_format(outer) == Format(9, 30, bias=200, specials="nan")
