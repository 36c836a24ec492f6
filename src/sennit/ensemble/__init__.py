"""Linear, kernel and tree models on the encoders' outputs, weighed by cross-validation and blended with the network.

On a few thousand rows a network trained by gradient descent is rarely the best of these, and which one is depends on
the table. All are held as plain tensors, and run on the host.
"""
