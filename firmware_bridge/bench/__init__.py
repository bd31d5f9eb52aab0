"""A source-meter and a switch matrix as a device: `device.open_bench` is the way in."""
