"""The `torch.compile` backend, and recording the graphs that Dynamo hands to any backend."""

from bridge.dynamo.comparison import Comparison, compare
from bridge.dynamo.compiler import Statistics, statistics
from bridge.dynamo.entry import Recorder, backend
from bridge.dynamo.records import GraphRecord, read_recording

__all__ = ["Comparison", "GraphRecord", "Recorder", "Statistics", "backend", "compare", "read_recording", "statistics"]
