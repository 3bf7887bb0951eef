"""What a model is called with: its signature, containers and dynamic shapes."""

from onnxsmith.exporter.inputs import caches as caches  # which registers its containers
