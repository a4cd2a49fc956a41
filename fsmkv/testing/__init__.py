"""Simulated engines, and the conformance tests that run on them. Importing it needs no extra."""

from fsmkv.testing.breach import BreachError, MisuseError
from fsmkv.testing.seeded import Faults
from fsmkv.testing.simulation import SimulatedEngine, SimulatedEvent, Simulation

__all__ = ["BreachError", "Faults", "MisuseError", "SimulatedEngine", "SimulatedEvent", "Simulation"]
