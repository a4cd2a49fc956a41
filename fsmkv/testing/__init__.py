"""Simulated engines, and the conformance tests that run on them. Importing it needs no extra."""

from fsmkv.testing.event import SimulatedEvent
from fsmkv.testing.faults import Faults
from fsmkv.testing.judge import BreachError
from fsmkv.testing.simulation import SimulatedEngine, Simulation

__all__ = ["BreachError", "Faults", "SimulatedEngine", "SimulatedEvent", "Simulation"]
