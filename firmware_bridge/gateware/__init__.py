"""The reference FPGA design. Only `project` can be imported without the `fpga` extra."""
