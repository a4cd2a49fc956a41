"""Simulated engines, and the conformance tests that run on them. Importing it needs no extra."""

from fsmkv.testing.breach import BreachError
from fsmkv.testing.simulator.event import SimulatedEvent
from fsmkv.testing.simulator.faults import Faults
from fsmkv.testing.simulator.simulation import SimulatedEngine, Simulation

__all__ = ["BreachError", "Faults", "SimulatedEngine", "SimulatedEvent", "Simulation"]
