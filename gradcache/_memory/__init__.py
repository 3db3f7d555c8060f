"""What a step holds on to: graphs on the device, and tensors in host memory or in a file."""
