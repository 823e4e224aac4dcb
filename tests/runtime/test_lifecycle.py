import logging
from types import SimpleNamespace

import pytest

import moorage
from moorage.errors import PluginError
from tests.support.backends import host_plugin
from tests.support.networks import Audited, mlp


@pytest.mark.parametrize("hook", ["moorage_before_unload", "moorage_after_unload"])
@pytest.mark.parametrize("way", ["unload", "deregister", "close"])
def test_a_failing_hook_is_reported_once_the_unload_is_done(runtime, host, hook, way):
    runtime.register(SimpleNamespace(**{hook: moorage.hookimpl(lambda: 1 / 0)}), "spoiler")
    runtime.set_allocator("host", allocator := Audited())
    count = 1 if way == "unload" else 2
    networks = [runtime.load(mlp().model, backends=["host"]) for _ in range(count)]
    ways = {
        "unload": networks[0].unload,
        "deregister": lambda: runtime.deregister("host", force=True),
        "close": runtime.close,
    }
    with pytest.raises(PluginError, match="spoiler"):
        ways[way]()
    allocator.assert_empty()
    assert ("host" in runtime.plugins) == (way == "unload")


def test_each_change_is_logged(runtime, caplog):
    caplog.set_level(logging.INFO, "moorage")
    runtime.register(host_plugin(), "extra")
    with runtime.load(mlp().model, backends=["host"], name="net"):
        runtime.set_allocator("host", Audited())
    runtime.deregister("extra")
    assert [record.getMessage() for record in caplog.records if record.name == "moorage"] == [
        "Registered plugin 'extra'",
        "Loaded network 'net' on host",
        "Moved backend 'host' to allocator Audited",
        "Unloaded network 'net'",
        "Deregistered plugin 'extra'",
    ]
