"""Convolution layers (`nn.Module` subclasses), and conversions between them."""
