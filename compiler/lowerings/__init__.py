"""Layers as functions of tensors, for every frontend. Nothing here imports a framework."""
