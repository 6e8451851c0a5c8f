"""What the torch_npu and pypto back ends share."""
