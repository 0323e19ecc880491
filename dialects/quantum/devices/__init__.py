"""Quantum devices as targets: `bridge.compile(f, target=device)`."""

from dialects.quantum.devices.interface import Device
from dialects.quantum.devices.recorder import Recorder
from dialects.quantum.devices.stabilizer import Stim
from dialects.quantum.transforms.decompose import decompose_into
