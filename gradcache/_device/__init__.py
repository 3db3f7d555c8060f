"""Getting the most from the device: transfers, spare memory and fewer launches."""
