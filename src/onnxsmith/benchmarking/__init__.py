"""Timing models against each other in ONNX Runtime, and finding where their time goes."""

from onnxsmith.benchmarking.profiling import Profile, profile
from onnxsmith.benchmarking.timing import Estimate, Timing, time_in_turns
from onnxsmith.benchmarking.workloads import Workload, prepare

__all__ = ["Estimate", "Profile", "Timing", "Workload", "prepare", "profile", "time_in_turns"]
