"""Any mix of the runtime's operations frees each block exactly once, to its own allocator."""

import gc

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import moorage
from moorage.errors import StateError
from tests.support.networks import Audited, mlp

PICK = st.integers(0, 99)


class Operations(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.allocators = backend, []
        self.runtime = moorage.Runtime(plugins=[backend], allocators={backend: self.allocator()})
        self.registered = True
        self.networks, self.bindings, self.handles, self.arrays = [], [], [], []

    def allocator(self):
        self.allocators.append(Audited())
        return self.allocators[-1]

    def loaded(self):
        return [entry for entry in self.networks if entry["loaded"]]

    @rule(rows=st.sampled_from([4, 64, "n"]), how=st.sampled_from("---os"), pick=PICK)
    def load(self, rows, how, pick):
        if not self.registered:
            return
        arguments = {"concurrency": 1 + pick % 2}
        if how == "o":
            arguments = {"allocators": {self.backend: self.allocator()}}
        elif how == "s" and (loaded := self.loaded()):
            arguments = {"share_memory_with": loaded[pick % len(loaded)]["network"]}
        network = self.runtime.load(mlp(rows).model, backends=[self.backend], **arguments)
        self.networks.append({"network": network, "case": mlp(rows), "loaded": True})

    @rule(pick=PICK, action=st.sampled_from(["run", "run", "bind", "release", "unload", "drop"]))
    def use_network(self, pick, action):
        if not self.networks:
            return
        entry = self.networks[pick % len(self.networks)]
        network, case = entry["network"], entry["case"]
        if action == "unload":
            network.unload()
            entry["loaded"] = False
        elif action == "drop":
            if not any(owner is entry for _, owner in self.bindings):
                self.networks.remove(entry)
                entry["cycle"] = entry  # so that only the collector finds it
        elif not entry["loaded"]:
            with pytest.raises(StateError):
                case.check(network)
        elif action == "bind":
            self.bindings.append((network.bind(case.feeds), entry))
        else:
            case.check(network) if action == "run" else network.release_memory()

    @rule(pick=PICK, drop=st.booleans())
    def use_binding(self, pick, drop):
        if not self.bindings:
            return
        binding, entry = self.bindings[pick % len(self.bindings)]
        if entry["loaded"]:
            entry["case"].check_binding(binding)
        if drop:
            self.bindings.remove((binding, entry))

    @rule(pick=PICK, keep_array=st.booleans())
    def tensor(self, pick, keep_array):
        if self.registered:
            self.handles.append(self.runtime.allocate_tensor(self.backend, (pick,), "uint8"))
            with self.handles[-1].map("w") as array:
                array[:] = pick
            if keep_array:
                self.arrays.append((array[1:], pick))
        if pick % 2 and self.handles:
            self.handles.pop(0).release()

    @rule(default=st.booleans())
    def swap(self, default):
        if self.registered:
            self.runtime.set_allocator(self.backend, None if default else self.allocator())

    @rule()
    def deregister_or_register(self):
        if self.registered:
            self.runtime.deregister(self.backend, force=True)
            for entry in self.networks:
                entry["loaded"] = False
        else:
            self.runtime.discover()
            self.runtime.set_allocator(self.backend, self.allocator())
        self.registered = not self.registered

    @rule()
    def collect(self):
        gc.collect(1)

    @invariant()
    def nothing_is_freed_twice_or_too_early(self):
        assert not [breach for allocator in self.allocators for breach in allocator.breaches]
        assert all(np.all(array == value) for array, value in self.arrays)

    def teardown(self):
        self.runtime.close()
        self.networks = self.bindings = self.handles = self.arrays = None
        gc.collect()
        for allocator in self.allocators:
            allocator.assert_empty()


@pytest.mark.parametrize("examples", [12, pytest.param(200, marks=pytest.mark.full)])
@pytest.mark.full_on_cl
def test_each_block_is_freed_exactly_once_to_its_own_allocator(backend, examples):
    limits = settings(max_examples=examples, stateful_step_count=40)
    run_state_machine_as_test(lambda: Operations(backend), settings=limits)
