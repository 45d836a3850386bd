"""A Keras model or a SavedModel as one TensorFlow function of flat tensors.

The frontend converts that function and the reference runs it, so both see the same inputs and outputs in one order.
"""
