"""The official Wan and HunyuanVideo code under `patch(libraries=True)`, at the published widths."""

import pytest

from tests.support.code_bases import CODE_BASES, check_code_base

pytestmark = [pytest.mark.gpu, pytest.mark.huge]


@pytest.mark.parametrize("name", CODE_BASES)
def test_every_call_is_served_without_flash_attn(name, install, monkeypatch, record_property):
    record_property("figure", check_code_base(name, "cuda", True, monkeypatch))


@pytest.mark.parametrize("name", CODE_BASES)
def test_every_call_is_served_beside_flash_attn(name, install, monkeypatch):
    install("flash 2", "flash 3")
    check_code_base(name, "cuda", False, monkeypatch)
